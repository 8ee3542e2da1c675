//! Watches which models a server holds during a repeat, to find the swaps.

use std::collections::VecDeque;

use crate::backend::LoadedModel;
use crate::record::ModelLoad;

/// A repeat's later loads are not recorded.
const MOST_LOADS: usize = 100_000;

#[derive(Default)]
pub struct ModelWatch {
    loads: Vec<ModelLoad>,
    /// Holds each model that the server has now, and its place in `loads` if its load was seen.
    held: Option<Vec<(String, Option<usize>)>>,
    /// Holds the models that have gone and whose room no other has taken yet, and when they went.
    gone: VecDeque<(String, u64)>,
}

impl ModelWatch {
    pub fn see(&mut self, models: &[LoadedModel], at_us: u64) {
        let held = self
            .held
            .get_or_insert_with(|| models.iter().map(|one| (one.name.clone(), None)).collect());
        let is_gone = |(name, _): &mut (String, _)| models.iter().all(|one| one.name != *name);
        for (name, load) in held.extract_if(.., is_gone) {
            load.into_iter().for_each(|load| self.loads[load].until_us = at_us);
            self.gone.retain(|(earlier, _)| *earlier != name);
            self.gone.push_back((name, at_us));
        }
        for LoadedModel { name, is_ready } in models {
            if held.iter().all(|(own, _)| own != name) && self.loads.len() < MOST_LOADS {
                self.gone.retain(|(own, _)| own != name);
                let evicted = self.gone.pop_back();
                held.push((name.clone(), Some(self.loads.len())));
                self.loads.push(ModelLoad {
                    model: name.clone(),
                    is_swap: evicted.is_some(),
                    from_us: evicted.map_or(at_us, |(_, gone_us)| gone_us),
                    ready_us: None,
                    until_us: u64::MAX,
                });
            }
            let own = held.iter().find(|(own, _)| own == name).and_then(|&(_, load)| load);
            own.filter(|_| *is_ready)
                .into_iter()
                .for_each(|load| _ = self.loads[load].ready_us.get_or_insert(at_us));
        }
    }

    pub fn finish(&mut self, at_us: u64) -> Vec<ModelLoad> {
        self.loads.iter_mut().for_each(|load| load.until_us = load.until_us.min(at_us));
        std::mem::take(&mut self.loads)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each look lists models by a letter, which is a capital once the model is ready.
    fn loads(looks: &[&str]) -> Vec<(String, bool, u64, Option<u64>, u64)> {
        let mut watch = ModelWatch::default();
        for (at, look) in (0..).zip(looks) {
            let model = |letter: char| LoadedModel {
                name: letter.to_lowercase().collect(),
                is_ready: letter.is_uppercase(),
            };
            watch.see(&look.chars().map(model).collect::<Vec<_>>(), at);
        }
        let fields =
            |one: ModelLoad| (one.model, one.is_swap, one.from_us, one.ready_us, one.until_us);
        watch.finish(99).into_iter().map(fields).collect()
    }

    #[test]
    fn a_swap_counts_from_the_eviction_and_a_load_beside_the_others_is_none() {
        let (a, b) = ("a".to_owned(), "b".to_owned());
        assert_eq!(
            loads(&["A", "", "b", "B", "a", "", "B"]),
            [
                (b.clone(), true, 1, Some(3), 4),
                (a.clone(), true, 4, None, 5),
                (b.clone(), true, 5, Some(6), 99)
            ]
        );
        assert_eq!(loads(&["A", "Ab", "AB"]), [(b, false, 1, Some(2), 99)]);
        assert_eq!(loads(&["A", "", "A"]), [(a, false, 2, Some(2), 99)]);
    }
}
