//! Deals prompts in a seeded order, each once before any is used again.

use super::random::{Purpose, Random};

pub struct Deck {
    seed: u64,
    order: Vec<usize>,
    position: u64,
}

impl Deck {
    /// A deck of `size` prompts, of which `dealt` have gone to earlier repeats.
    pub fn new(seed: u64, size: usize, dealt: u64) -> Self {
        let mut deck = Self { seed, order: vec![0; size], position: dealt };
        deck.shuffle();
        deck
    }

    pub fn deal(&mut self) -> usize {
        let size = self.order.len() as u64;
        let prompt = self.order[(self.position % size) as usize];
        self.position += 1;
        if self.position.is_multiple_of(size) {
            self.shuffle();
        }
        prompt
    }

    fn shuffle(&mut self) {
        let round = self.position / self.order.len() as u64;
        self.order.iter_mut().enumerate().for_each(|(index, place)| *place = index);
        Random::new(self.seed, Purpose::Dealing, [round, 0]).shuffle(&mut self.order);
    }
}
