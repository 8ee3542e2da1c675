//! The requests of an engine that are past their prefill, in the order of arrival.
//!
//! Each gets one token in every batch. So only the batches are counted, and a request is brought up
//! to date when it is looked at. `fit` replays a run thousands of times, and needs this speed.

use super::sequence::Sequence;

#[derive(Default)]
pub struct Decoding {
    /// Each request comes with the count of batches as of which it is up to date.
    sequences: Vec<(Sequence, u64)>,
    /// For each request, the count of batches at which it ends.
    ends: Vec<u64>,
    first_end: u64,
    batches: u64,
    /// The tokens that the requests hold together, and those of them that are in the prefix cache.
    pub context: u64,
    pub shared: u64,
}

impl Decoding {
    pub fn len(&self) -> usize {
        self.sequences.len()
    }

    pub fn add(&mut self, sequence: Sequence) {
        let end = self.batches + sequence.request.max_tokens - sequence.output;
        self.first_end = if self.ends.is_empty() { end } else { self.first_end.min(end) };
        self.context += sequence.held;
        self.shared += sequence.shared;
        self.ends.push(end);
        self.sequences.push((sequence, self.batches));
    }

    pub fn advance(&mut self, batches: u64) {
        self.batches += batches;
        self.context += batches * self.len() as u64;
    }

    /// Counts the batches that can pass before the one in which a request ends.
    pub fn uneventful_batches(&self) -> u64 {
        self.first_end.saturating_sub(self.batches + 1)
    }

    pub fn place_of(&self, ticket: u64) -> Option<usize> {
        self.sequences.binary_search_by_key(&ticket, |(sequence, _)| sequence.ticket).ok()
    }

    pub fn get(&mut self, place: usize) -> &mut Sequence {
        let (sequence, as_of) = &mut self.sequences[place];
        let tokens = self.batches - std::mem::replace(as_of, self.batches);
        (sequence.held, sequence.output) = (sequence.held + tokens, sequence.output + tokens);
        sequence
    }

    pub fn stop_after_this_batch(&mut self, place: usize) {
        self.ends[place] = self.batches + 1;
        self.first_end = self.first_end.min(self.batches + 1);
    }

    /// Removes one of the requests that have ended.
    pub fn pop_ended(&mut self) -> Option<Sequence> {
        if self.first_end > self.batches {
            return None;
        }
        self.ends.iter().position(|&end| end <= self.batches).map(|place| self.remove(place))
    }

    pub fn pop_newest(&mut self) -> Option<Sequence> {
        self.len().checked_sub(1).map(|last| self.remove(last))
    }

    fn remove(&mut self, place: usize) -> Sequence {
        self.get(place);
        let (sequence, _) = self.sequences.remove(place);
        self.ends.remove(place);
        self.first_end = self.ends.iter().copied().min().unwrap_or(0);
        self.context -= sequence.held;
        self.shared -= sequence.shared;
        sequence
    }
}
