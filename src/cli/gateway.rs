//! `stormgauge gateway`

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::{Value, json};

use super::flags::set;
use super::{online, report};
use crate::config::{Policy, Workload, load_tree};
use crate::console;
use crate::error::{Error, Result};
use crate::http::Endpoint;
use crate::input::{Node, Origin, scale_time, written};
use crate::os::{make_room_for_files, unique_id};
use crate::policy::RoutingRule;
use crate::proxy::{self, Settings, Upstream};
use crate::terms::Priority;

/// Each connection takes two file descriptors. This many more are reserved for refusals, probes and
/// records.
const OWN_FILES: u64 = 400;
/// A host that is switched off does not refuse a connection, so failover needs a timeout.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    /// A model server; repeat it for several
    #[arg(long, value_name = "URL", required = true, num_args = 1..)]
    pub(super) upstream: Vec<String>,
    /// A port on loopback, or an address and a port; port 0 takes any that is free
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8100")]
    pub(super) listen: String,
    /// A policy file or a built-in name; its [gateway] is enforced [default: the workload's, or none]
    #[arg(long, value_name = "POLICY")]
    pub(super) policy: Option<PathBuf>,
    /// The workload that the policy was tested with, for its classes and deadlines
    #[arg(long, value_name = "FILE")]
    pub(super) workload: Option<PathBuf>,
    /// The promise to users, for drop_late and for a recording's timely share
    #[arg(long, value_name = "TIME")]
    pub(super) deadline: Option<String>,
    /// Multiply the policy's times and the deadlines, to test beside a run that does
    #[arg(long, value_name = "X", default_value_t = 1.0)]
    pub(super) time_scale: f64,
    /// Write the traffic to this folder, as a run
    #[arg(long, value_name = "DIR")]
    pub(super) record: Option<PathBuf>,
    /// Keep prompts and answers in the recording
    #[arg(long, requires = "record")]
    pub(super) store_text: bool,
    /// PEM file of the authority that signed the upstreams' certificates
    #[arg(long, value_name = "FILE")]
    pub(super) ca_file: Option<String>,
    /// The upstreams' GPUs, by their numbers in nvidia-smi [default: those that hold their processes]
    #[arg(long, value_name = "N,...", value_delimiter = ',')]
    pub(super) gpus: Vec<u64>,
    #[command(flatten)]
    pub(super) pool: PoolFlags,
    #[command(flatten)]
    pub(super) limits: LimitFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Several upstreams")]
pub(super) struct PoolFlags {
    /// A server that is kept warm, and gets calls only under load; repeat it for several
    #[arg(long, value_name = "URL", requires = "spare_at")]
    spare: Vec<String>,
    /// Bring in a spare above this many open calls for each serving upstream
    #[arg(long, value_name = "N", requires = "spare")]
    spare_at: Option<u32>,
    /// How long a newcomer's share takes to grow to full
    #[arg(long, value_name = "TIME", default_value = "30s")]
    slow_start: String,
    /// The least time between two newcomers
    #[arg(long, value_name = "TIME", default_value = "5s")]
    stagger: String,
    /// The model for warm-up calls [default: the only one served]
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// The variable that holds the key for warm-up calls; clients still bring their own
    #[arg(long, value_name = "VARIABLE")]
    api_key_env: Option<String>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Limits")]
pub(super) struct LimitFlags {
    /// Further connections get a 503
    #[arg(long, value_name = "N", default_value_t = 4096, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    max_connections: u32,
    /// A larger request gets a 413
    #[arg(long, value_name = "MIB", default_value_t = 32, value_parser = clap::value_parser!(u32).range(1..=1024))]
    max_body_mib: u32,
    /// How long a connection may take to bring a request's headers, or stay idle
    #[arg(long, value_name = "TIME", default_value = "30s")]
    header_timeout: String,
    /// How long open requests may take to finish after SIGTERM or Ctrl-C
    #[arg(long, value_name = "TIME", default_value = "60s")]
    drain: String,
}

const AFTER_HELP: &str = "\
Examples:
  stormgauge gateway --upstream http://127.0.0.1:8080 --record reports/monday
  stormgauge gateway --upstream http://127.0.0.1:8080 --listen 8100 --policy one-owner --deadline 2m";

pub fn execute(args: &Args) -> Result<()> {
    serve(args.settings()?)
}

/// Serves until it is interrupted, and then prints the recording's report, if there is one.
pub(super) fn serve(settings: Settings) -> Result<()> {
    let record = settings.record.clone();
    if !settings.listen.ip().is_loopback() {
        console::warning(
            "other machines can reach this port, and stormgauge checks no credentials itself",
        );
    }
    online(async |interrupt| proxy::serve(settings, interrupt).await)?;
    record.as_deref().map_or(Ok(()), report::conclude_and_print)
}

impl Args {
    /// Returns the flags of a gateway with no policy, no upstream and no address.
    pub(super) fn plain(limits: LimitFlags) -> Self {
        let [slow_start, stagger] = ["0s"; 2].map(str::to_owned);
        Self {
            upstream: Vec::new(),
            listen: String::new(),
            policy: None,
            workload: None,
            deadline: None,
            time_scale: 1.0,
            record: None,
            store_text: false,
            ca_file: None,
            gpus: Vec::new(),
            pool: PoolFlags {
                spare: Vec::new(),
                spare_at: None,
                slow_start,
                stagger,
                model: None,
                api_key_env: None,
            },
            limits,
        }
    }

    pub(super) fn settings(&self) -> Result<Settings> {
        let time = |flag, text| Node::from_flag(flag, text).duration_or_zero();
        let scale =
            Node::from_json("--time-scale", &json!(self.time_scale), &Origin::flag("--time-scale"));
        let scale = scale.number(0.0001..=100.0)?;
        let tested = self.workload.as_deref().map(unscaled).transpose()?;
        let mut workload = Workload::read(self.recording_workload(tested.as_ref(), scale)?)?;
        workload.time_scale = scale;
        let policy = self.policy(tested.as_ref(), &workload)?;
        let serving = self.upstream.iter().map(|url| self.upstream(url, false));
        let spares = self.pool.spare.iter().map(|url| self.upstream(url, true));
        let upstreams: Vec<_> = serving.chain(spares).collect::<Result<_>>()?;
        let mut names: Vec<_> = upstreams.iter().map(|upstream| &upstream.endpoint.shown).collect();
        names.sort();
        if let Some(pair) = names.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(Error::input(format!("{} is named twice", pair[0]))
                .at("--upstream")
                .help("name each server once"));
        }
        // A recording names each upstream in its report.
        workload.server.replicas =
            upstreams.iter().skip(1).map(|one| one.endpoint.url.clone()).collect();
        Ok(Settings {
            listen: read_address(&self.listen, "--listen")?,
            upstreams,
            routing: RoutingRule {
                slow_start: time("--slow-start", &self.pool.slow_start)?,
                stagger: time("--stagger", &self.pool.stagger)?,
                spare_at: self.pool.spare_at.unwrap_or(u32::MAX).into(),
            },
            gpus: self.gpus.clone(),
            policy,
            workload,
            record: self.record.clone(),
            max_connections: affordable(self.limits.max_connections.into())?,
            max_body: (self.limits.max_body_mib as usize) << 20,
            header_timeout: Node::from_flag("--header-timeout", &self.limits.header_timeout)
                .duration()?,
            drain: time("--drain", &self.limits.drain)?,
            serving: None,
        })
    }

    fn policy(&self, tested: Option<&Workload>, workload: &Workload) -> Result<Policy> {
        let own = tested.and_then(|tested| tested.policy.as_ref());
        let named = self.policy.as_deref().map(Policy::load).or_else(|| own.map(Policy::named_by));
        let Some(policy) = named.transpose()? else { return Ok(Policy::default()) };
        let Some(rule) = &policy.gateway else {
            let name = &policy.name;
            let words =
                format!("the policy {name} has no [gateway], so there is nothing to enforce");
            return Err(Error::input(words).at("--policy").help(
                "its [[retry]] layers belong in the clients; add a [gateway], or give no policy",
            ));
        };
        if rule.drop_late && !workload.has_deadline() {
            console::warning(
                "drop_late cannot act with no deadline; give --deadline or --workload",
            );
        }
        policy.for_workload(workload)
    }

    fn server(&self, url: &str) -> Node {
        let shape = json!({
            "prompts": { "builtin": true, "reuse": "cached" },
            "repeats": { "cold": 0, "warm": 1 },
            // A closed loop is the nearest kind of phase, because real clients decide the load.
            "phase": [{ "name": "recorded", "concurrency": self.limits.max_connections, "duration": "7d" }],
        });
        let mut tree = Node::from_json("", &shape, &Origin::flag("the command line"));
        set(&mut tree, "server.url", "--upstream", Some(url.into()));
        set(&mut tree, "server.ca_file", "--ca-file", self.ca_file.as_deref().map(Value::from));
        tree
    }

    fn upstream(&self, url: &str, is_spare: bool) -> Result<Upstream> {
        let mut keyed = self.server(url);
        let variable = self.pool.api_key_env.as_deref().map(Value::from);
        set(&mut keyed, "server.api_key_env", "--api-key-env", variable);
        let keyed = Workload::read(keyed)?;
        let has_choice = self.upstream.len() + self.pool.spare.len() > 1;
        // Credentials in the URL are the gateway's own, so its clients' requests go without them.
        let mut bare = keyed.server.url.clone();
        let _ = bare.set_password(None).and(bare.set_username(""));
        bare.set_query(None);
        let timeout = has_choice.then_some(CONNECT_TIMEOUT);
        let endpoint = |workload: &Workload| Endpoint::connecting_within(workload, timeout);
        let for_clients = endpoint(&Workload::read(self.server(bare.as_str()))?)?;
        Ok(Upstream::new(for_clients, endpoint(&keyed)?, self.pool.model.clone(), is_spare))
    }

    /// Builds the workload that a recording stores. It has the tested workload's named classes, and
    /// a class named after each priority.
    fn recording_workload(&self, tested: Option<&Workload>, scale: f64) -> Result<Node> {
        let flagged =
            self.deadline.as_deref().map(|time| Node::from_flag("--deadline", time).duration());
        let deadline = flagged.transpose()?.or(tested.and_then(|tested| tested.deadline));
        let scaled = |time: Option<Duration>| time.map(|time| written(scale_time(time, scale)));
        let named =
            tested.iter().flat_map(|tested| &tested.classes).filter(|class| class.name.is_some());
        let mut classes: Vec<_> = named
            .map(|class| json!({ "name": class.name, "priority": class.priority, "deadline": scaled(class.deadline) }))
            .collect();
        for priority in Priority::ALL {
            if classes.iter().all(|class| class["name"] != json!(priority)) {
                classes.push(json!({ "name": priority, "priority": priority }));
            }
        }
        let share = format!("{}%", 100.0 / classes.len() as f64);
        classes.iter_mut().for_each(|class| class["share"] = share.as_str().into());
        let mut tree = self.server(&self.upstream[0]);
        set(&mut tree, "class", "--workload", Some(classes.into()));
        set(&mut tree, "deadline", "--deadline", scaled(deadline).map(Value::from));
        set(&mut tree, "store_text", "--store-text", Some(self.store_text.into()));
        // The seed is unique, so that two gateways do not draw the same jitter.
        set(&mut tree, "seed", "", u64::from_str_radix(&unique_id(), 16).ok().map(Value::from));
        Ok(tree)
    }
}

/// Loads a workload without its `time_scale`, which shortens tests but not real users' deadlines.
fn unscaled(path: &Path) -> Result<Workload> {
    let mut tree = load_tree(path)?;
    tree.take("time_scale");
    Workload::read(tree)
}

pub(super) fn read_address(text: &str, flag: &str) -> Result<SocketAddr> {
    let port = text.strip_prefix("localhost:").unwrap_or(text).trim_start_matches(':').parse();
    port.map(|port| (Ipv4Addr::LOCALHOST, port).into()).or_else(|_| text.parse()).map_err(|_| {
        Error::input("this is no address to listen on")
            .at(flag)
            .help("write it like 8100, 127.0.0.1:8100 or [::1]:8100")
    })
}

fn affordable(connections: u64) -> Result<usize> {
    let files = make_room_for_files();
    let most = files.saturating_sub(OWN_FILES) / 2;
    if most == 0 {
        return Err(Error::failed(format!("{files} open files are too few for a gateway"))
            .help("raise the hard limit (ulimit -Hn)"));
    }
    if most < connections {
        console::warning(format_args!(
            "{files} open files allow only {most} connections; raise the hard limit (ulimit -Hn)"
        ));
    }
    Ok(most.min(connections) as usize)
}
