//! Spreads work over the cores.

use std::panic::resume_unwind;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use crate::error::Result;

/// Runs `work` on every core. Results keep the order of `items`, whatever the number of cores.
pub fn in_parallel<T: Sync, R: Send>(
    items: &[T],
    work: impl Fn(&T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let next = AtomicUsize::new(0);
    let take_turns = || {
        let indices = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        let own = indices.map_while(|index| Some(work(items.get(index)?).map(|one| (index, one))));
        own.collect::<Result<Vec<_>>>()
    };
    let cores = thread::available_parallelism().map_or(1, usize::from).min(items.len());
    let shares = thread::scope(|scope| -> Result<Vec<_>> {
        let threads: Vec<_> = (0..cores).map(|_| scope.spawn(take_turns)).collect();
        let joined = threads.into_iter().map(thread::ScopedJoinHandle::join);
        joined.map(|share| share.unwrap_or_else(|panic| resume_unwind(panic))).collect()
    })?;
    let mut results: Vec<_> = shares.into_iter().flatten().collect();
    results.sort_by_key(|&(index, _)| index);
    Ok(results.into_iter().map(|(_, result)| result).collect())
}
