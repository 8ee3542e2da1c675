//! Sends the gateway's executions to the server, and learns from their answers.

use std::mem;
use std::time::Duration;

use super::bucket::{Spent, is_bad_request};
use super::{Gateway, Out};
use crate::config::Route;
use crate::policy::event::Report;
use crate::policy::retry;
use crate::policy::routing::Finding;
use crate::terms::{Ending, Outcome, Progress, Shed};
use crate::units::Time;

/// A client that hangs up sooner has more likely changed its mind than timed out.
const LEAST_CLIENT_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Execution {
    job: u64,
    /// The replica that has the request, if any does.
    replica: Option<usize>,
    /// How many replicas have refused its connection.
    undelivered: usize,
    sent: Time,
    first_token: Option<Time>,
}

impl<T: Clone> Gateway<T> {
    pub fn progress(&mut self, now: Time, id: u64, at: Time, progress: Progress) {
        let Some(execution) = self.executions.get_mut(&id) else { return };
        let Some(job) = self.jobs.get_mut(&execution.job) else { return };
        self.retries.progress(id, at, progress);
        if progress == Progress::FirstToken {
            (job.has_token, execution.first_token) = (true, Some(at));
            self.tokenless.remove(&id);
            if let Some(rule) = &self.rule.breaker {
                self.breaker.job_settled(rule, execution.job, at, true);
            }
        }
        if let Some(replica) = execution.replica {
            self.router.heard(replica, id, at, execution.first_token.is_some());
        }
        if job.has_token || !self.holds_headers {
            let notify = |&request| Out::Progress { request, at, progress };
            self.out.extend(job.listeners.iter().map(notify));
        }
        // Bytes before the first token are no sign of life, because vLLM sends headers and pings
        // while a request is still queued.
        if job.has_token {
            self.limits.heard(at, true);
            self.dispatch(now, at);
        }
    }

    /// Closes the job to later requests, because its answer has outgrown the replay buffer.
    pub fn overflowed(&mut self, execution: u64) {
        if let Some(execution) = self.executions.get(&execution) {
            self.close_to_joiners(execution.job);
        }
    }

    pub fn answered(&mut self, now: Time, id: u64, at: Time, ending: Ending, report: Report) {
        if self.executions.contains_key(&id) {
            if ending == Ending::Completed {
                self.limits.heard(at, self.limits.running() > 1);
            }
            self.close(id, at, ending.outcome(), Some(ending), report);
            self.retries.answered(now, id, at, ending);
            self.follow_retries(now);
            self.dispatch(now, at);
        }
    }

    /// Takes note that the connection could not be made, so no server has seen the request. Returns
    /// whether the driver may `route` it again. Whatever the policy, it gets as many tries as there
    /// are replicas.
    pub fn undelivered(&mut self, id: u64, is_replicas_fault: bool) -> bool {
        let Some(execution) = self.executions.get_mut(&id) else { return false };
        let Some(replica) = execution.replica.take() else { return false };
        execution.undelivered += 1;
        self.router.release(replica, id, execution.sent, Finding::Nothing);
        if is_replicas_fault {
            self.router.lost(replica);
        }
        is_replicas_fault && execution.undelivered < self.router.replica_count()
    }

    /// Chooses the execution's replica. Returns `None` if none is ready.
    pub fn route(&mut self, now: Time, id: u64) -> Option<usize> {
        let (demand, execution) = (self.open_jobs(), self.executions.get_mut(&id)?);
        let job = self.jobs.get(&execution.job)?;
        let key = match (job.request.prefix?, self.rule.route) {
            (_, Route::Random) => self.dice.another(6).roll(id).between([0, u32::MAX.into()]),
            (prefix, _) => prefix,
        };
        execution.replica = self.router.pick(now, id, demand, job.failed_at, key);
        execution.replica
    }

    /// Does what the gateway's own retry layer asks for.
    pub(super) fn follow_retries(&mut self, now: Time) {
        while let Some(out) = self.retries.out.pop_front() {
            match out {
                retry::Out::Send { request: execution, task, retried_by, .. } => {
                    let Some(job) = self.jobs.get_mut(&task.id) else { continue };
                    if retried_by.is_some() {
                        if job.listeners.is_empty() || self.breaker.is_open() {
                            self.retries.cancel(task.id, now, Outcome::Unfinished);
                            self.shed(task.id, now, Shed::BreakerOpen, Duration::ZERO);
                            continue;
                        }
                        // A retry is charged without waiting, which delays the jobs after it.
                        if let Some(rate) = self.rule.token_rate {
                            job.reserved =
                                self.limits.bucket.reserve(rate, job.request.demand, now);
                        }
                    }
                    let replaced = job.execution.replace(execution);
                    self.out.extend(replaced.map(|execution| Out::Forget { execution }));
                    let new = Execution { job: task.id, sent: now, ..Execution::default() };
                    self.executions.insert(execution, new);
                    self.tokenless.insert(execution, now);
                    let (payload, is_retry) = (job.request.payload.clone(), retried_by.is_some());
                    let replica = self.route(now, execution);
                    self.out.push_back(Out::Execute { execution, replica, payload, is_retry });
                }
                retry::Out::HangUp { request, at, outcome } => {
                    self.close(request, at, outcome, None, Report::default());
                }
                retry::Out::Done { task, at, ending, .. } => self.finish(task.id, at, ending),
            }
        }
    }

    /// Ends an execution. `ending` is `None` if it was given up.
    fn close(
        &mut self,
        id: u64,
        at: Time,
        outcome: Outcome,
        ending: Option<Ending>,
        report: Report,
    ) {
        let Some(Execution { job, replica, sent, first_token, .. }) = self.executions.remove(&id)
        else {
            return;
        };
        self.tokenless.remove(&id);
        let (has_token, took) = (first_token.is_some(), at.saturating_sub(sent));
        // If someone still listens, it was the gateway that gave the execution up.
        let mut is_own_timeout = false;
        if let Some(job) = self.jobs.get_mut(&job) {
            (job.failed_at, is_own_timeout) = (replica, !job.listeners.is_empty());
            if let Some(rate) = self.rule.token_rate {
                let (reserved, demand) = (mem::take(&mut job.reserved), job.request.demand);
                let spent = Spent { ending, has_token, took, report };
                self.limits.bucket.settle(rate, demand, reserved, spent);
            }
        }
        let is_overdue = is_own_timeout || (!has_token && took >= LEAST_CLIENT_TIMEOUT);
        let finding = match (ending, outcome) {
            (None, Outcome::TimedOut) if is_overdue => Finding::Timeout,
            (None, _) | (_, Outcome::Empty) => Finding::Nothing,
            (Some(ending), _) if is_bad_request(ending) => Finding::Nothing,
            (_, Outcome::Completed) => Finding::Completed,
            (_, Outcome::Refused) => Finding::Refusal,
            (Some(Ending::TimedOut | Ending::Status { code: 408 | 504, .. }), _) => {
                Finding::Timeout
            }
            _ => Finding::Error,
        };
        replica.into_iter().for_each(|replica| self.router.release(replica, id, at, finding));
        let health = match ending {
            // An execution that is given up before its first token counts as a failure, whoever
            // gave it up.
            None => (!has_token).then_some(false),
            Some(_) => (finding != Finding::Nothing).then_some(finding == Finding::Completed),
        };
        let ttft = first_token.unwrap_or(at).saturating_sub(sent);
        self.limits.steer(&self.rule, sent, at, ttft, report, health);
        if let Some((rule, is_healthy)) = self.rule.breaker.zip(health) {
            self.breaker.execution_ended(&rule, at, is_healthy);
        }
        self.out.push_back(Out::Close { execution: id, at, outcome });
    }
}
