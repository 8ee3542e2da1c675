//! Deals each call its class by chance, and that class's prompts in a seeded order, each once before any is used again.

use super::random::{Purpose, Random};

/// A class as the schedule knows it.
#[derive(Clone, Copy)]
pub struct Stock {
    /// Of the calls, from 0 to 1.
    pub share: f64,
    pub prompts: usize,
}

pub struct Dealer {
    /// Each class's share, the place of its first prompt, and its deck.
    decks: Vec<(f64, usize, Deck)>,
    random: Random,
}

impl Dealer {
    /// Earlier repeats have had `dealt` calls.
    pub fn new(seed: u64, stream: u64, stocks: &[Stock], dealt: u64) -> Self {
        let mut first = 0;
        let deck = |(class, stock): (u64, &Stock)| {
            first += stock.prompts;
            let dealt = (dealt as f64 * stock.share).ceil() as u64;
            (stock.share, first - stock.prompts, Deck::new(seed, class, stock.prompts, dealt))
        };
        Self {
            decks: (0..).zip(stocks).map(deck).collect(),
            random: Random::new(seed, Purpose::Classes, [stream, 0]),
        }
    }

    /// A class, and a place among all prompts. Taking turns would make each class's arrivals
    /// smoother than real ones.
    pub fn deal(&mut self) -> (usize, usize) {
        let mut left = self.random.unit();
        let class = self.decks.iter().position(|(share, ..)| {
            left -= share;
            left < 0.0
        });
        let class = class.unwrap_or(self.decks.len() - 1);
        let (_, first, deck) = &mut self.decks[class];
        (class, *first + deck.deal())
    }
}

struct Deck {
    class: u64,
    seed: u64,
    order: Vec<usize>,
    position: u64,
}

impl Deck {
    /// A deck of `size` prompts, of which `dealt` have gone to earlier repeats.
    fn new(seed: u64, class: u64, size: usize, dealt: u64) -> Self {
        let mut deck = Self { seed, class, order: vec![0; size], position: dealt };
        deck.shuffle();
        deck
    }

    fn deal(&mut self) -> usize {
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
        Random::new(self.seed, Purpose::Dealing, [round, self.class]).shuffle(&mut self.order);
    }
}
