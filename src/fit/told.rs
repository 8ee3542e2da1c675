//! Takes over what need not be fitted: what the server reported, the probe saw, or the user gives.

use super::peaks::Peaks;
use super::requests::Requests;
use crate::error::Result;
use crate::record::{Run, RunEvent};
use crate::sim::{KEEPS_ABANDONED_WORK, ServerProfile, TOKENS_IN_A_MIB};
use crate::terms::{Handling, Warning, WarningCode};

/// The tokens that requests seem to hold can exceed the KV cache this far, as preempted ones count.
const HELD_BEYOND_KV: f64 = 1.5;

/// A size that is `None` has to be fitted.
#[derive(Clone, Copy, Default)]
pub struct Sizes {
    pub slots: Option<u64>,
    pub kv_tokens: Option<u64>,
    pub batch_tokens: Option<u64>,
}

pub struct Told {
    /// The defaults of the server's kind, with all that is known in their place.
    pub server: ServerProfile,
    pub sizes: Sizes,
    pub is_kind_known: bool,
}

impl Told {
    pub fn of(
        run: &Run,
        given: Sizes,
        requests: &Requests,
        peaks: &Peaks,
        warnings: &mut Vec<Warning>,
    ) -> Result<Self> {
        let mut warn = |words: &str| warnings.push(Warning::new(WarningCode::NotFitted, words));
        let pin = &run.header.pin;
        let pinned = |name| pin.count(name).filter(|&size| size <= ServerProfile::LARGEST);
        let kind = pin.server_kind().filter(|kind| !kind.is_generic());
        let mut server = ServerProfile::named(kind.unwrap_or(KEEPS_ABANDONED_WORK))?;

        // A cache that shares prefixes unseen, or keeps a sliding window, holds more than its size.
        let could_hold = |&tokens: &u64| peaks.held_tokens as f64 <= tokens as f64 * HELD_BEYOND_KV;
        let sizes = Sizes {
            // Older pins of vLLM count the slots of one engine, but its gauge covers them all.
            slots: given.slots.or(pinned("runtime.slots").map(|slots| slots.max(peaks.gauged))),
            kv_tokens: given.kv_tokens.or(pinned("runtime.kv_tokens").filter(could_hold)),
            batch_tokens: given.batch_tokens.or(pinned("runtime.batch_tokens")),
        };
        server.slots = sizes.slots.unwrap_or(peaks.running[0]).max(1);
        server.kv_tokens = sizes.kv_tokens.unwrap_or(ServerProfile::LARGEST);
        server.batch_tokens = sizes.batch_tokens.unwrap_or(server.batch_tokens);
        server.block_tokens = pinned("runtime.block_tokens").unwrap_or(server.block_tokens);
        server.engines = pinned("runtime.engines")
            .unwrap_or(1)
            .min(ServerProfile::MOST_ENGINES)
            .min(server.slots);
        if let Some(mib) = pin.value("runtime.prompt_cache_mib").and_then(|mib| mib.as_u64()) {
            server.ram_cache_tokens =
                mib.saturating_mul(TOKENS_IN_A_MIB).min(ServerProfile::LARGEST);
        }

        let shares_prompts =
            run.header.prompts.shared_messages > 0 || run.workload.shares_prefixes();
        if shares_prompts
            && run.header.has_own_load()
            && requests.all().all(|one| one.cached_tokens.is_none())
        {
            server.prefix_cache = false;
            warn(
                "the prompts share a prefix, but the server did not say how much it had cached; the \
                 speeds include that saving, so prefix_cache is off, and the fit holds only for such prompts",
            );
        }

        let probed = probed(run)?;
        server.headers = probed.headers.unwrap_or(server.headers);
        server.abandoned_queued = probed.abandoned_queued.unwrap_or(server.abandoned_queued);
        server.abandoned_running = probed.abandoned_running.unwrap_or(server.abandoned_running);
        let cure = match run.header.imported {
            Some(_) => "set abandoned_queued and abandoned_running if you know better",
            None => {
                "set probe = true in the workload to have that tried, as the built-in workload `calm` does"
            }
        };
        match (probed.abandoned_queued.and(probed.abandoned_running), kind) {
            (Some(_), _) => {}
            (None, Some(kind)) => warn(&format!(
                "what the server does with abandoned work was not seen, so it is taken to do what {} \
                 usually does; {cure}",
                kind.title()
            )),
            (None, None) => warn(&format!(
                "the server's kind is unknown, so it is taken to go on with work that was given up; {cure}"
            )),
        }
        Ok(Self { server, sizes, is_kind_known: kind.is_some() })
    }
}

fn probed(run: &Run) -> Result<Handling> {
    let mut probed = Handling::default();
    run.events(|event| {
        if let RunEvent::Probed(found) = event {
            probed = found;
        }
        Ok(())
    })?;
    Ok(probed)
}
