//! A run's records as Prometheus text: what `run --metrics` showed at its end.

use crate::error::Result;
use crate::record::Run;
use crate::telemetry::RunMetrics;

pub fn metrics(run: &Run) -> Result<String> {
    let (metrics, arm) = (RunMetrics::default(), run.name());
    metrics.add_arm(&arm, run.header.simulated);
    run.calls(|call| {
        let (_, class) = run.phase_and_class(&call.place)?;
        metrics.add_call(&arm, &call, call.is_timely(&run.workload.classes[class]) == Some(true));
        Ok(())
    })?;
    run.stragglers(|late| {
        run.phase_and_class(&late.place)?;
        metrics.add_attempt(&arm, &late.place, &late.attempt, true);
        Ok(())
    })?;
    run.executions(|execution| {
        run.phase_and_class(&execution.place)?;
        metrics.add_execution(&arm, &execution);
        Ok(())
    })?;
    Ok(metrics.text())
}
