//! Tests GPU sampling through a stand-in NVML library, which the real nvml-wrapper crate loads.

use std::os::fd::OwnedFd;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::gateway::Gateway;
use crate::harness::{Mock, ONCE, Sandbox, Setup, assert_says, number, pause, wait_until, warning};

/// The stand-in has only the versioned file name, like the real library in WSL and in containers.
const LIBRARY: &str = "libnvidia-ml.so.1";

fn with_stand_in() -> Sandbox {
    let sandbox = Sandbox::new();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/harness/nvml_stand_in.rs");
    let mut rustc = Command::new("rustc");
    rustc.args(["--edition=2024", "--crate-type=cdylib", source, "-o"]).arg(sandbox.path(LIBRARY));
    assert!(rustc.status().unwrap().success());
    sandbox.env("LD_LIBRARY_PATH", ".").env("STAND_IN_SERVER", &std::process::id().to_string())
}

fn one_slow_call(sandbox: &Sandbox, setup: Setup) -> (Value, String) {
    let server = setup.start(|_, reply| {
        pause(2000);
        reply.answer();
    });
    sandbox.workload(&server.url, "server.gpus = [0, 1]\nphase = [{ burst = 1 }]");
    let ran = sandbox.expect(0, &format!("run w.toml {ONCE}"));
    (sandbox.json("run/summary.json"), ran.stdout)
}

#[test]
fn every_named_gpu_is_sampled_on_the_calls_clock_and_a_brief_peak_is_kept() {
    let sandbox = with_stand_in();
    let (summary, table) = one_slow_call(&sandbox, Setup::plain());
    let figures = |gpu: &Value| {
        let names =
            ["peak_memory_mib", "peak_server_memory_mib", "mean_utilisation_pct", "mean_power_w"];
        names.map(|name| gpu[name].as_f64())
    };
    let gpu = &summary["gpu"];
    assert_eq!(figures(gpu), [11_000.0, 700.0, 60.0, 300.0].map(Some));
    assert_eq!(figures(&gpu["devices"][0]), [9000.0, 700.0, 40.0, 150.0].map(Some));
    assert_eq!(figures(&gpu["devices"][1]), [Some(2000.0), None, Some(80.0), Some(150.0)]);
    assert_says(&table, &["0 Stand-in: peak memory 9,000 MiB, the server's 700 MiB"]);
    sandbox.expect(1, "gate run --limit 'gpu_memory < 10GiB'").prints(&["11,000 MiB"]);
    let hardware = &sandbox.json("run/run.json")["pin"]["hardware"];
    assert_eq!(
        [&hardware["gpu"]["value"], &hardware["driver"]["value"]],
        ["2 x Stand-in", "580.1"]
    );

    let samples = sandbox.lines("run/samples.jsonl");
    let counted = |sample: Option<&Value>| {
        (0..2).map(|gpu| number(&sample.unwrap()["gpus"][gpu]["energy_j"])).sum::<f64>()
    };
    let joules = counted(samples.last()) - counted(samples.first());
    assert!(
        joules > 300.0 && (number(&gpu["energy_j"]) - joules).abs() < 1e-6,
        "300 W for 2 s, but {joules} J"
    );
    assert_eq!(
        number(&gpu["joules_per_output_token"]),
        number(&gpu["energy_j"]) / number(&summary["warm"]["output_tokens"])
    );
    assert_eq!(gpu["wasted_energy_j"], 0.0);
    sandbox.expect(1, "gate run --limit 'gpu.energy_j < 300'");

    let call = &sandbox.lines("run/calls.jsonl")[0];
    let open = number(&call["planned_us"])..number(&call["ended_us"]);
    let mut times: Vec<_> =
        sandbox.lines("run/samples.jsonl").iter().map(|sample| number(&sample["at_us"])).collect();
    times.retain(|at| open.contains(at));
    let mut gaps: Vec<_> = times.windows(2).map(|pair| pair[1] - pair[0]).collect();
    gaps.sort_by(f64::total_cmp);
    assert!((80e3..120e3).contains(&gaps[gaps.len() / 2]), "ten a second, but {gaps:?}");
}

#[test]
fn a_memory_query_that_fails_is_unknown_with_its_reason_and_the_rest_goes_on() {
    for (error, reason) in [("3", "does not support"), ("4", "denies permission")] {
        let sandbox = with_stand_in().env("STAND_IN_MEMORY_ERROR", error);
        let (summary, table) = one_slow_call(&sandbox, Setup::plain());
        assert_eq!(summary["gpu"]["peak_memory_mib"], Value::Null, "half a total would flatter");
        assert_eq!(summary["gpu"]["mean_power_w"], 300.0);
        assert_says(summary["sources"]["gpu_memory"].as_str().unwrap(), &["unknown: ", reason]);
        assert_says(&table, &[reason]);
        sandbox.expect(3, "gate run --limit 'gpu_memory < 70GiB'").prints(&[reason]);
    }
}

#[test]
fn without_the_library_the_run_goes_on_and_says_why() {
    // The empty file shadows any real NVML library on the machine.
    let sandbox = Sandbox::new().env("LD_LIBRARY_PATH", ".");
    sandbox.write(LIBRARY, "");
    let server = Mock::answering();
    let ran = sandbox.expect(0, &format!("run --url {} --burst 1 {ONCE}", server.url));
    ran.prints(&["GPU unknown: no NVIDIA driver"]);
    assert_eq!(sandbox.json("run/summary.json")["gpu"], Value::Null);
}

#[test]
fn this_machines_gpus_are_not_given_as_those_of_a_server_elsewhere() {
    // A process named ssh holds the listening socket, as at the local end of an SSH tunnel.
    let (sandbox, setup) = (with_stand_in(), Setup::plain());
    std::os::unix::fs::symlink("/bin/sh", sandbox.path("ssh")).unwrap();
    let mut tunnel = Command::new(sandbox.path("ssh"))
        .args(["-c", "read _"])
        .stdin(Stdio::piped())
        .stdout(OwnedFd::from(setup.listener.try_clone().unwrap()))
        .spawn()
        .unwrap();
    let (summary, table) = one_slow_call(&sandbox, setup);
    tunnel.wait().unwrap();
    assert_eq!(summary["gpu"], Value::Null);
    assert_says(&table, &["GPU unknown: the server is on another host"]);
    assert_eq!(sandbox.json("run/run.json")["machine"]["gpus"], json!([]));
}

/// Sends 8 calls at once under a policy that cuts the calls in flight as GPU memory fills.
fn run_beside_a_stranger(sandbox: &Sandbox, settings: &str) -> Value {
    let server = Mock::serving_slowly(8, 300);
    let phases = "phase = [{ name = 'a', burst = 1, duration = '1s' }, { name = 'b', burst = 8 }]";
    sandbox.workload(&server.url, &format!("{settings}\n{phases}"));
    let pressure = "pressure.gpu_memory = { from = '80%', to = '95%' }";
    sandbox.write("p.toml", format!("[gateway]\nmax_in_flight = 8\nmax_queue = 0\n{pressure}"));
    sandbox.shell("rm -rf run");
    sandbox.summary_of(&format!("run w.toml --policy p.toml {ONCE}"))
}

#[test]
fn a_strangers_gpu_is_no_part_of_the_figures_the_pin_or_the_pressure() {
    let traced = with_stand_in().env("STAND_IN_STRANGER", "77600");
    let untraced = with_stand_in().env("STAND_IN_STRANGER", "77600").env("STAND_IN_SERVER", "0");
    for (sandbox, settings) in [(&traced, ""), (&untraced, "server.gpus = [0]")] {
        let summary = run_beside_a_stranger(sandbox, settings);
        let gpu = &summary["gpu"];
        assert_eq!([&gpu["peak_memory_mib"], &gpu["mean_utilisation_pct"]], [9000.0, 40.0]);
        assert_eq!(summary["warm"]["completed"], 9);
        assert_eq!(warning(&summary, "all_gpus"), "");
        assert_eq!(sandbox.json("run/run.json")["pin"]["hardware"]["gpu"]["value"], "1 x Stand-in");
    }

    let summary = run_beside_a_stranger(&untraced, "");
    assert_eq!(summary["gpu"]["peak_memory_mib"], 86_600.0);
    assert!(number(&summary["warm"]["completed"]) < 9.0);
    assert_says(warning(&summary, "all_gpus"), &["all 2 GPUs of this machine", "server.gpus"]);
}

#[test]
fn a_pin_that_counted_all_gpus_still_holds_and_a_gpu_that_is_not_here_is_refused() {
    let (sandbox, server) = (with_stand_in(), Mock::answering());
    sandbox.workload(&server.url, "pin = 'pin.toml'\nphase = [{ burst = 1 }]");
    for (gpus, exit) in [("2 x Stand-in", 0), ("3 x Stand-in", 4)] {
        sandbox.write(
            "pin.toml",
            format!("hardware.gpu = {{ value = '{gpus}', source = 'reported' }}"),
        );
        sandbox.expect(exit, "run w.toml --cold 0 --warm 1");
    }
    sandbox.workload(&server.url, "server.gpus = [2]\nphase = [{ burst = 1 }]");
    sandbox.expect(2, "run w.toml").complains(&["w.toml:3:", "no GPU 2; it has 0, 1"]);
}

#[test]
fn the_deployed_gateway_steers_by_its_upstreams_gpus_or_says_that_it_cannot() {
    let settings =
        "max_in_flight = 8\nmax_queue = 0\npressure.gpu_memory = { from = '80%', to = '95%' }";
    let own = std::process::id().to_string();
    for (traced, flags, is_known) in [(&*own, "", true), ("0", "--gpus 0", true), ("0", "", false)]
    {
        let sandbox =
            with_stand_in().env("STAND_IN_STRANGER", "77600").env("STAND_IN_SERVER", traced);
        let server = Mock::serving_slowly(8, 500);
        let gateway = Gateway::with(&sandbox, &server, settings, flags);
        let scrapes = || server.requests().iter().filter(|one| one.path() == "/metrics").count();
        wait_until("the gateway has acted on its first reading", || scrapes() >= 2);
        let summary = sandbox.summary_of(&format!("run -u {} --burst 8 {ONCE}", gateway.url));
        assert_eq!(summary["warm"]["completed"] == 8, is_known, "{flags}");
        assert_eq!(gateway.running.stderr_so_far().contains("--gpus"), !is_known);
    }
}
