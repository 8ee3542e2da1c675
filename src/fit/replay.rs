//! Sends a run's requests to the simulated server, with the lengths that they really had.

use std::time::Duration;

use super::requests::{Request, Requests, Times};
use crate::sim::{Part, ServerProfile, SimReply, SimRequest, SimServer};
use crate::units::Time;

/// Returns the simulated times of each request, in the order of `Requests::all`. With `only_fitted`,
/// a repeat stops once its fitted requests have ended.
pub fn times(model: &ServerProfile, requests: &Requests, only_fitted: bool) -> Vec<Times> {
    // The real server had room for these requests. Unless it makes them wait for it, that is all.
    let waits_for_room = model.kind.simulated().pools_kv_cache;
    let longest = requests.all().map(|one| one.prompt_tokens + one.output_tokens).max();
    let least =
        if waits_for_room { longest.unwrap_or(0) * model.engines } else { ServerProfile::LARGEST };
    let model = ServerProfile { kv_tokens: model.kv_tokens.max(least), ..model.clone() };
    requests.repeats.iter().flat_map(|repeat| of_repeat(&model, repeat, only_fitted)).collect()
}

fn of_repeat(model: &ServerProfile, requests: &[Request], only_fitted: bool) -> Vec<Times> {
    let is_wanted = |request: &Request| request.is_fitted() || !only_fitted;
    let mut wanted = requests.iter().filter(|request| is_wanted(request)).count();
    let mut real_ends: Vec<_> = requests.iter().map(|request| request.ended_s).collect();
    real_ends.sort_by(f64::total_cmp);
    let mut server = SimServer::new(model, Vec::new(), None, false);
    let mut times = vec![Times::default(); requests.len()];
    let (mut sent, mut ends) = (Vec::<Time>::new(), Vec::<Time>::new());
    let (mut now, may_preempt) = (Time::ZERO, model.kv_tokens < ServerProfile::LARGEST);
    loop {
        let next = requests.get(sent.len());
        // `due` is `None` while the next request waits for an earlier one's answer.
        let due = next.and_then(|next| {
            let ended = if next.is_closed_loop {
                real_ends.partition_point(|&end| end <= next.sent_s)
            } else {
                0
            };
            // If a closed loop were sent by the clock, it would pile up on a slightly slower
            // server.
            let (since, real_s) = match (ended.checked_sub(1), sent.last()) {
                (Some(last), _) => (*ends.get(last)?, real_ends[last]),
                (_, Some(&previous)) => (previous, requests[sent.len() - 1].sent_s),
                (_, None) => (Time::ZERO, next.sent_s),
            };
            Some(now.max(since + Duration::from_secs_f64(next.sent_s - real_s)))
        });
        let wake = server.next_wake();
        if let Some((next, due)) = next.zip(due.filter(|&due| wake.is_none_or(|wake| due <= wake)))
        {
            now = due;
            let order = SimRequest {
                execution: sent.len() as u64,
                prompt_tokens: next.prompt_tokens,
                max_tokens: next.output_tokens,
                streams: next.times.first_token_s.is_some(),
                cached_tokens: next.cached_tokens.unwrap_or(0),
                // A preempted request finds what is left of its own blocks.
                parts: Vec::from_iter(
                    may_preempt.then_some(Part { key: sent.len() as u64, tokens: 0 }),
                ),
            };
            server.send(now, order);
            sent.push(now);
            continue;
        }
        let Some(wake) = wake.filter(|_| wanted > 0) else { return times };
        now = wake;
        server.wake(now, due.unwrap_or(Time::MAX));
        for (execution, said) in server.replies.drain(..) {
            let index = execution as usize;
            let (own, took_s) = (&mut times[index], (now - sent[index]).as_secs_f64());
            match said {
                SimReply::Token => own.first_token_s = own.first_token_s.or(Some(took_s)),
                SimReply::Done(usage) => {
                    (own.end_s, own.decodes) = (took_s, usage.output_tokens > 1);
                    ends.push(now);
                    wanted -= usize::from(is_wanted(&requests[index]));
                }
                _ => {}
            }
        }
    }
}
