//! One run, or a comparison, as a single page that needs no script and no network.

mod answers;
mod chart;
mod checkup;
mod found;
mod history;
mod latency;
mod parts;
mod timelines;

use maud::{Markup, html};

pub use checkup::checkup;
pub use found::found;
pub use history::history;

use super::advice::{self, Folder};
use super::page::Facts;
use super::{comparison, facts, mark, tables, traffic};
use crate::analysis::{Measured, Summary};
use crate::archive::retest::{Present, triggers};
use crate::compare::{Candidate, Comparison, Row};
use crate::error::Result;
use crate::input::written;
use crate::record::Run;
use crate::terms::WarningCode;
use crate::units::{figure, share};
use parts::{Tile, block, folded, section};

struct Arm<'a> {
    name: &'a str,
    run: &'a Run,
    summary: &'a Summary,
}

fn any_simulated(arms: &[Arm]) -> bool {
    arms.iter().any(|arm| arm.summary.simulated)
}

pub fn report(run: &Run, summary: &Summary) -> Result<String> {
    // The title avoids the folder's name, so that the page is the same wherever the run is kept.
    let name = format!("{} under {}", run.header.workload_name, run.policy.name);
    let arms = [Arm { name: &name, run, summary }];
    let cautions =
        summary.warning(WarningCode::Incomplete).into_iter().chain(summary.misleading_warnings());
    let mut findings = facts::findings(summary);
    findings.retain(|&(label, _)| label != "Warnings");
    let [main_table, other_table] = tables::by_relevance(run, summary);
    let other_tables = [
        other_table,
        traffic::parts(summary),
        tables::tokens(summary),
        tables::time_spent(summary),
        tables::server_means(summary),
        tables::percentiles(summary),
    ];
    let body = html! {
        (header(&name, &arms, &summary.verdict))
        (parts::cause(&advice::cause(run, summary)))
        (parts::next_step(&advice::after_run(run, summary, Folder::Current)))
        (parts::cautions(&cautions.map(|warning| warning.message.clone()).collect::<Vec<_>>()))
        (parts::tiles(&tiles(run, summary)))
        (block(&traffic::clients(summary)))
        (block(&main_table))
        (charts(&arms))
        (folded("All figures", &html! { @for table in &other_tables { (block(table)) } (parts::facts(&findings)) }))
        (records(&arms)?)
    };
    Ok(parts::page(&format!("{name}{}", mark(summary.simulated)), &body))
}

pub fn comparison(compared: &Comparison) -> Result<String> {
    let sides = compared.arms.iter();
    let arms: Vec<_> =
        sides.map(|(name, side)| Arm { name, run: side.run, summary: &side.summary }).collect();
    let title = arms.iter().map(|arm| arm.name).collect::<Vec<_>>().join(" against ");
    let named = |candidate: &Candidate| html! { @if arms.len() > 2 { h3 { (compared.baseline) " → " (candidate.name) } } };
    let each = |content: &dyn Fn(&Candidate, &Measured) -> Markup| {
        html! {
            @for (candidate, side) in compared.sides() {
                @let content = content(candidate, side);
                @if !content.0.is_empty() { (named(candidate)) (content) }
            }
        }
    };
    let body = html! {
        (header(&title, &arms, &compared.verdict))
        (each(&|candidate, side| html! {
            (parts::cause(&comparison::causes(compared, candidate, side)))
            (parts::next_step(&advice::after_comparison(compared, candidate, side.run)))
            (parts::cautions(&candidate.callouts.iter().map(|callout| callout.message.clone()).collect::<Vec<_>>()))
            (parts::tiles(&changes(candidate, side.summary.is_storm())))
            (parts::table(&comparison::main_figures(compared, candidate, side)))
        }))
        @if let Some(grid) = comparison::overview(compared) { (parts::table(&grid)) }
        (section("Answers that changed", &each(&|candidate, _| answers::changed(&compared.baseline, candidate))))
        (charts(&arms))
        (folded("Other figures", &each(&|candidate, side| parts::table(&comparison::other_figures(compared, candidate, side)))))
        (folded("What differs between the runs", &each(&|candidate, _| parts::facts(&comparison::differences(candidate)))))
        (records(&arms)?)
    };
    Ok(parts::page(&format!("{title}{}", mark(compared.simulated)), &body))
}

/// Draws the charts, starting with those that suit the load.
fn charts(arms: &[Arm]) -> Markup {
    let over_time = section("Over time", &timelines::draw(arms));
    let latency = html! {
        (section("Where the time went", &latency::bars(arms)))
        (section("The slowest calls", &latency::curves(arms)))
    };
    let is_about_time = arms.iter().any(|arm| arm.summary.is_storm() || arm.run.header.recorded);
    html! { @if is_about_time { (over_time) (latency) } @else { (latency) (over_time) } }
}

fn header(title: &str, arms: &[Arm], verdict: &str) -> Markup {
    let latest = arms.iter().map(|arm| arm.run.header.started_at).max().unwrap_or_default();
    html! { header {
        p.quiet {
            b { "stormgauge" } " · " (title) " · " (latest.format("%Y-%m-%d %H:%M UTC"))
            @if any_simulated(arms) { " " mark { "Simulated: not a measurement" } }
        }
        (parts::verdict(verdict))
    } }
}

fn tiles(run: &Run, summary: &Summary) -> Vec<Tile> {
    let (state, stats) = summary.headline();
    let tile = |label: &str, value, note| Tile { label: label.to_owned(), value, note, tone: "" };
    let recovery = summary.recovery.as_ref().map(|recovery| {
        let (value, tone) = recovery
            .recovered
            .map_or(("undecided", ""), |did| if did { ("yes", "better") } else { ("no", "worse") });
        let note = recovery
            .after_s
            .map(|after| format!("{} s after the {}", figure(after), recovery.trigger));
        Tile { tone, ..tile("recovered", value.to_owned(), note.unwrap_or_default()) }
    });
    let is_shared = |&all: &_| run.workload.deadlines().iter().all(|&own| own == Some(all));
    let deadline = run.workload.deadline.filter(is_shared);
    let completed = share(stats.completed, stats.calls);
    let ttft = stats.ttft_all_ms.map(|all| ("p95 TTFT", all));
    let tail = ttft.or(stats.e2e_all_ms.map(|all| ("p95 end to end", all)));
    let all = [
        recovery,
        stats.timely.map(|timely| {
            let note = deadline.map_or("by each class's deadline".to_owned(), |deadline| {
                format!("within {}", written(deadline))
            });
            tile("timely", share(timely, stats.with_deadline), note)
        }),
        tail.map(|(label, all)| tile(label, all.p95.to_string(), format!("of all {state} calls"))),
        stats
            .completed_per_hour
            .map(|rate| tile("completed per hour", figure(rate), format!("{completed} of calls"))),
        stats.rates.output_tokens_per_s_per_user.filter(|_| !summary.is_storm()).map(|speed| {
            tile("output tokens a second", figure(speed), "for the median user".to_owned())
        }),
        stats.amplification.filter(|_| summary.is_storm() || !stats.storm.retries.is_empty()).map(
            |each| {
                let wasted = stats.storm.wasted_share().map(|share| format!("{share} wasted"));
                tile("server requests per call", figure(each), wasted.unwrap_or_default())
            },
        ),
        stats.quality.as_ref().map(|all| {
            let note = format!("of {} checked", all.checked);
            tile("answers that passed", share(all.passed, all.checked), note)
        }),
    ];
    all.into_iter().flatten().collect()
}

fn changes(candidate: &Candidate, is_storm: bool) -> Vec<Tile> {
    let figures = match is_storm {
        true => ["recovered", "timely", "failed", "ttft.p95", "amplification", "quality"],
        false => {
            ["timely", "failed", "ttft.p95", "e2e.p95", "output_tokens_per_s_per_user", "quality"]
        }
    };
    let tile = |row: &Row| Tile {
        label: row.label.clone(),
        value: comparison::value(row, row.candidate),
        note: format!("was {}", comparison::value(row, row.baseline)),
        tone: comparison::direction(row),
    };
    figures.iter().filter_map(|figure| candidate.row(figure)).map(tile).collect()
}

/// Renders the folded sections on quality, set-up, warnings, pin and retest triggers. A section that is
/// the same for all arms is shown once.
fn records(arms: &[Arm]) -> Result<Markup> {
    let each = |content: &dyn Fn(&Arm) -> Result<Markup>| -> Result<Markup> {
        let contents = arms.iter().map(content).collect::<Result<Vec<_>>>()?;
        let is_shared = contents.iter().all(|content| content.0 == contents[0].0);
        Ok(
            html! { @if is_shared { (contents[0]) } @else { @for (arm, content) in arms.iter().zip(&contents) {
                @if !content.0.is_empty() { h3 { (arm.name) } (content) }
            } } },
        )
    };
    let quality = |Arm { summary, .. }: &Arm| {
        let why = summary
            .sources
            .get("answers")
            .filter(|source| source.starts_with("unknown") && summary.warm.quality.is_none());
        Ok(
            html! { (block(&tables::quality(summary))) (parts::facts(&facts::quality(summary))) @if let Some(why) = why { p.quiet { "Quality is " (why) "." } } },
        )
    };
    let set_up = |Arm { run, summary, .. }: &Arm| {
        let id =
            ("Run", format!("{}, made with stormgauge {}", run.header.id, run.header.stormgauge));
        Ok(parts::facts(&[facts::set_up(run, summary), vec![id]].concat()))
    };
    let pin = |Arm { run, .. }: &Arm| {
        Ok(html! { dl.pin { @for (name, field) in run.header.pin.fields() {
            dt { (name) }
            dd { (field) @if let Some(source) = field.source_name() { span.quiet { " (" (source) ")" } } }
        } } })
    };
    let retest = |Arm { run, summary, .. }: &Arm| {
        let all = triggers(run, summary, &Present::unknown(run.header.started_at))?;
        let tested: Facts = all.into_iter().map(|trigger| (trigger.name, trigger.tested)).collect();
        Ok(parts::facts(&tested))
    };
    Ok(html! {
        (folded("Quality", &each(&quality)?))
        (folded("Policy and set-up", &each(&set_up)?))
        (folded("Warnings", &each(&|arm| Ok(block(&super::warnings(arm.summary))))?))
        (folded("Pin: the exact model, tokenizer and runtime", &each(&pin)?))
        (folded("When to test again", &html! {
            p { "These figures hold until one of the following changes or is exceeded. " code { "stormgauge retest" } " checks them." }
            (each(&retest)?)
        }))
    })
}
