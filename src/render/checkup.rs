//! The answer of a checkup, on one screen.

use std::time::Duration;

use super::found::settings;
use super::page::{Block, NextStep, under};
use crate::analysis::sentence;
use crate::checkup::{
    Checkup, Cure, Limit, OverloadTest, RealStorm, SimulatedStorm, Speed, TippingPoint, Users,
};
use crate::find::Standing;
use crate::record::ColdMethod;
use crate::units::{about, at_most, count, counted, exactly, figure, lasting, time_ms, times};

/// A recovery is judged by the calls that follow this share of the time after the trigger.
const UNJUDGED_SHARE: f64 = 0.75;

pub fn blocks(found: &Checkup) -> Vec<Block> {
    [Block::Verdict(found.verdict.clone())].into_iter().chain(details(found)).collect()
}

pub(super) fn details(found: &Checkup) -> Vec<Block> {
    let point = &found.tipping_point;
    let set_up = format!(
        "{}; called by {}, at a usual load of {}% of capacity",
        found.server, found.clients, found.load_pct
    );
    let capacity = found.capacity_per_s.zip(found.capacity_calls).map(|(rate, calls)| {
        format!(
            "It finishes at most {} calls a second, measured on {}.",
            figure(rate),
            counted(calls, "call")
        )
    });
    let measured = [found.speed.as_ref().map(speed), capacity].into_iter().flatten();
    let measured = measured.chain(found.checks.iter().map(|one| check(found, one)));
    let predicted = [
        found.users.as_ref().map(users),
        surge(point),
        stall(point),
        meaning(point),
        found.without_cure.map(|storm| without_cure(storm, point)),
        found.cure.as_ref().map(|own| cure(own, &found.trigger(), point)),
        found.overload_test.map(overload_test),
    ];
    let facts = [
        vec![("Server", set_up), ("Calls", found.calls.clone())],
        under(if found.simulated { "Simulated" } else { "Measured" }, measured),
        under("Predicted", predicted.into_iter().flatten()),
        under("Secrets", found.unsaved.iter().map(|words| sentence(words, false))),
    ];
    let settings = found.cure.iter().flat_map(|cure| settings(&cure.settings));
    [Block::Facts(facts.concat())]
        .into_iter()
        .chain(settings)
        .chain(quick_test(found))
        .chain(next_step(found))
        .collect()
}

fn quick_test(found: &Checkup) -> Option<Block> {
    let length = seconds(found.quick_s?);
    let words = format!(
        "Try the change in a quick test on the server itself. It stops once its verdict is clear, probably after about {length}."
    );
    Some(Block::Next(NextStep::new(words, found.quick_command.clone())))
}

fn next_step(found: &Checkup) -> Option<Block> {
    let command = found.confirm_command.clone()?;
    let length = found
        .confirm_s
        .map(|length_s| format!(", which takes about {}", seconds(length_s)))
        .unwrap_or_default();
    let words = match found.standing {
        Standing::Confirmed => {
            format!("After a change to the server, run that storm again{length}.")
        }
        _ if found.quick_s.is_some() => {
            format!("Then confirm the whole answer in a full storm{length}.")
        }
        _ => format!("Try the answer in a full storm on the server itself{length}."),
    };
    Some(Block::Next(NextStep::new(words, Some(command))))
}

fn seconds(seconds: f64) -> String {
    about(Duration::from_secs_f64(seconds))
}

fn speed(Speed { warm, cold_ms, cold_method }: &Speed) -> String {
    let first = warm.ttft_ms.map(|ms| format!(" Its first token comes after {}.", time_ms(ms)));
    let rate =
        warm.output_tokens_per_s.map(|rate| format!(", at {} tokens a second", figure(rate)));
    let state = match cold_method {
        Some(ColdMethod::Restart | ColdMethod::Unload) => "With the model unloaded",
        _ => "With no cached prompt",
    };
    let subject = if first.is_some() { "the first token" } else { "a call" };
    let cold = cold_ms.map(|ms| match ms > warm.ttft_ms.unwrap_or(warm.e2e_ms) {
        true => format!(" {state}, {subject} took up to {}.", time_ms(ms)),
        false => format!(" {state}, it was no slower."),
    });
    let [first, rate, cold] = [first, rate, cold].map(Option::unwrap_or_default);
    format!(
        "A call alone takes {}{rate} (median of {}).{first}{cold}",
        time_ms(warm.e2e_ms),
        count(warm.calls)
    )
}

fn users(users: &Users) -> String {
    let within = time_ms(users.within_s * 1e3);
    match users.count.zip(users.calls_per_s) {
        Some((people, rate)) => format!(
            "It holds about {} who pause {} between calls ({} calls a second), and answers 95% of their calls within {within}.",
            counted(two_digits(people), "user"),
            exactly(users.think_time_s),
            figure(rate)
        ),
        None => {
            format!("At no load that was tried does it answer 95% of the calls within {within}.")
        }
    }
}

/// Rounds down, so that the server is not flattered.
fn two_digits(number: u64) -> u64 {
    let unit = 10u64.pow(number.max(1).ilog10().saturating_sub(1));
    number / unit * unit
}

/// Gives the range that chance and the error of the fit leave for the tipping point.
fn failures(limit: Limit, show: impl Fn(f64) -> String) -> Option<String> {
    Some(match limit.range? {
        (_, Some(high)) if high <= limit.least_tried => {
            format!("it stays down even from {}", show(high))
        }
        (low, Some(high)) => {
            format!("it tips over somewhere between {} and {}", show(low), show(high))
        }
        (low, None) => format!(
            "it may tip over from {}, though some runs came back from {}",
            show(low),
            show(limit.most_tried)
        ),
    })
}

fn search(subject: &str, limit: Limit, show: impl Fn(f64) -> String) -> String {
    let safe = || format!("it came back from {}, the most that was tried", show(limit.most_tried));
    format!("{subject}: {}.", failures(limit, &show).unwrap_or_else(safe))
}

fn surge(point: &TippingPoint) -> Option<String> {
    let subject = format!("A surge of {}", exactly(point.surge_s?));
    Some(search(&subject, point.height_search?, |height| {
        format!("{} times capacity", times(height))
    }))
}

fn stall(point: &TippingPoint) -> Option<String> {
    Some(search("A stall, in which it takes calls but answers none", point.outage_search?, lasting))
}

fn meaning(point: &TippingPoint) -> Option<String> {
    let ((deadline_s, after_s), _) =
        point.deadline_s.zip(point.after_s).zip(point.height_search)?;
    let source = if point.is_default_deadline { ", which --deadline changes" } else { "" };
    let scale = point.time_scale.filter(|&scale| scale < 1.0);
    let scale = scale.map(|scale| {
        format!(" To save time, each storm runs with these times multiplied by {scale}.")
    });
    Some(format!(
        "To come back means that within {}, 95% of the calls again meet a deadline of {}{source}.{}",
        seconds(after_s * UNJUDGED_SHARE),
        exactly(deadline_s),
        scale.unwrap_or_default()
    ))
}

/// Says how long after the end of a trigger the calls met their deadline again. A run may recover and
/// still have a few late calls in a row in the time that it is judged by.
fn how_soon(after_s: f64, point: &TippingPoint) -> String {
    match after_s {
        0.0 => "at once".to_owned(),
        _ if point.after_s.is_some_and(|all_s| after_s > all_s * UNJUDGED_SHARE) => {
            format!("except in short spells that recurred for up to {}", at_most(after_s))
        }
        _ => format!("within {}", at_most(after_s)),
    }
}

fn without_cure(storm: SimulatedStorm, point: &TippingPoint) -> String {
    let (trigger, runs) = (storm.trigger(), counted(storm.repeats, "further simulated run"));
    match (storm.recovered, storm.recovered_after_s) {
        (Some(true), Some(after_s)) => format!(
            "After {trigger}, new calls were on time again {} in all of {runs}.",
            how_soon(after_s, point)
        ),
        (Some(false), _) => format!("It came back from {trigger} in none of {runs}."),
        _ => format!("It did not clearly come back from {trigger} in every one of {runs}."),
    }
}

fn cure(cure: &Cure, trigger: &str, point: &TippingPoint) -> String {
    let soon = cure
        .recovered_after_s
        .map(|after_s| format!(", and new calls were on time again {}", how_soon(after_s, point)));
    let other = cure.other_trigger.and_then(|other| {
        let soon = how_soon(other.recovered_after_s?, point);
        Some(format!(" It also came back from {}, {soon}.", other.trigger()))
    });
    let [with, without, delivered, delivered_without] = [
        cure.timely_after_pct,
        cure.timely_after_without_pct,
        cure.delivered_pct,
        cure.delivered_without_pct,
    ]
    .map(|share| share.map_or("none".to_owned(), |pct| format!("{}%", pct.floor())));
    let slowest = cure.recovered_if_slowest.filter(|&runs| runs < cure.repeats);
    let slowest = slowest.map(|runs| {
        format!(" On the slowest server that the fit allows, it came back in only {runs}.")
    });
    let [soon, slowest, other] = [soon, slowest, other].map(Option::unwrap_or_default);
    format!(
        "With the change below it came back from {trigger} in {} of {} simulated runs{soon}.{slowest} \
         After the trouble, {with} of the calls were on time, against {without} without the change. It answered \
         {delivered} of all calls, against {delivered_without}.{other}",
        count(cure.recovered),
        count(cure.repeats)
    )
}

fn overload_test(test: OverloadTest) -> String {
    format!(
        "As a check, the simulation predicted a p95 of {} for an overload of {}. The server took {}.",
        time_ms(test.predicted_ms),
        counted(test.calls, "call"),
        time_ms(test.measured_ms)
    )
}

fn check(found: &Checkup, storm: &RealStorm) -> String {
    let agreement = match storm.check.agrees {
        Some(true) => ", as predicted",
        Some(false) => ", against the prediction",
        None => "",
    };
    sentence(&(found.outcome(storm) + agreement), false)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_to_recover_never_contradicts_what_coming_back_means() {
        let point = TippingPoint { after_s: Some(5400.0), ..TippingPoint::default() };
        assert_eq!(
            [0.0, 4050.0, 5250.0].map(|after_s| how_soon(after_s, &point)),
            [
                "at once",
                "within 68 minutes",
                "except in short spells that recurred for up to 88 minutes"
            ]
        );
    }
}
