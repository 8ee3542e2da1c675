//! Lets a request listen to work that is there already.

use std::collections::HashMap;

use super::{Gateway, Out, Request, Stage};
use crate::policy::{Ending, Progress};
use crate::units::Time;

impl<T: Clone> Gateway<T> {
    pub(super) fn job_to_join(&self, request: &Request<T>, at: Time) -> Option<u64> {
        let identical = || {
            let id = *self.by_content.get(&request.content?)?;
            let job = &self.jobs[&id];
            let is_open = !matches!(job.stage, Stage::Kept { .. });
            (is_open && at <= job.arrived + self.rule.coalesce_identical?).then_some(id)
        };
        self.by_identity.get(&request.identity).copied().or_else(identical)
    }

    pub(super) fn attach(&mut self, at: Time, request: u64, id: u64, identity: u64) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        if self.rule.coalesce && self.by_identity.insert(identity, id).is_none() {
            job.calls.push(identity);
        }
        if job.has_token {
            self.out.push_back(Out::Progress { request, at, progress: Progress::FirstToken });
        }
        if let Stage::Kept { .. } = job.stage {
            let served = job.served(true, None);
            return self.out.push_back(Out::Answer {
                request,
                at,
                ending: Ending::Completed,
                served,
            });
        }
        job.listeners.insert(request);
        job.cancel_at = None;
        self.listeners.insert(request, (id, true));
        self.rearm(id);
    }

    pub(super) fn close_to_joiners(&mut self, id: u64) {
        let Some(job) = self.jobs.get(&id) else { return };
        let forget = |index: &mut HashMap<u64, u64>, key: &u64| {
            if index.get(key) == Some(&id) {
                index.remove(key);
            }
        };
        job.calls.iter().for_each(|identity| forget(&mut self.by_identity, identity));
        job.request.content.iter().for_each(|content| forget(&mut self.by_content, content));
    }
}
