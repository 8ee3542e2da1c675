//! Fits synthetic prompts to a server's token counts and context length.

use crate::backend::Server;
use crate::error::Result;
use crate::pin::Pin;
use crate::plan::Job;
use crate::prompts::{PromptSet, TokenSizer};
use crate::terms::{Api, Warning, WarningCode};
use crate::units::count;

/// Limits the traces that set no `max_context` to the server's context length. The limit is stored
/// with the run, so that `--like` replays the same lengths and a run with other lengths is not
/// taken for the same load.
pub fn fit_context(job: &mut Job, pin: &Pin) -> Result<Vec<Warning>> {
    let context = pin.value("runtime.context_length").and_then(|length| length.as_u64());
    let mut warnings = Vec::new();
    if let Some(context) = context.filter(|context| (16..=i32::MAX as u64).contains(context)) {
        let mut has_changed = false;
        let traces = job.workload.phases.iter_mut().flat_map(|phase| &mut phase.trace);
        for (trace, window) in
            traces.zip(&job.prompts.windows).filter(|(_, one)| !one.fits(context))
        {
            if trace.max_context.is_none() && job.like.is_none() {
                (trace.max_context, has_changed) = (Some(context), true);
                continue;
            }
            let words = format!(
                "phase {} has calls too long for the server's context of {} tokens; they may fail or be cut",
                window.phase,
                count(context)
            );
            warnings.push(Warning::new(WarningCode::TraceTooLong, words));
        }
        if has_changed {
            job.prompts = PromptSet::load(&job.workload)?.into();
            job.prompts.settle(&mut job.workload);
        }
    }
    let changes = job.prompts.windows.iter().flat_map(|window| &window.changes);
    warnings.extend(changes.map(|words| Warning::new(WarningCode::TraceChanged, words)));
    Ok(warnings)
}

/// Sizes prompts by the server's token counts for a few probes, unless a tokenizer has done so.
/// Returns a warning if that fails.
pub async fn find_sizer(job: &Job, server: &Server, api: Api) -> Option<Warning> {
    if !job.prompts.needs_sizer || job.prompts.sizer.get().is_some() {
        return None;
    }
    let why = measure(job, server, api).await.map(|sizer| job.prompts.sizer.set(sizer)).err()?;
    let words = format!(
        "prompts are sized at a token a word, as the server did not count them ({why}); name the \
         model's tokenizer.json in prompts.tokenizer"
    );
    Some(Warning::new(WarningCode::LengthsEstimated, words))
}

async fn measure(job: &Job, server: &Server, api: Api) -> Result<TokenSizer, String> {
    let (workload, endpoint) = (&job.workload, &server.endpoint);
    let requests = server.probes(api, &workload.sampling);
    let mut counts = [0; 4];
    for (count, probe) in counts.iter_mut().zip(TokenSizer::probes()) {
        let body = requests.body(&probe);
        let reply = endpoint.post(requests.route, &body, workload.server.startup_timeout).await;
        let reply = endpoint.json(requests.route, reply)?;
        *count = api.prompt_tokens_in(&reply).ok_or("its answer has no count of prompt tokens")?;
    }
    TokenSizer::of_counts(counts)
        .ok_or_else(|| "its counts do not follow the prompts' length".to_owned())
}
