//! Prompts of random words, for load whose length matters and whose meaning does not.

use serde_json::{Map, json};

use super::Prompt;
use crate::schedule::{Purpose, Random};
use crate::workload::Synthetic;

/// Common and three letters long, so that a word is one token, and four characters.
/// Stored runs are replayed from this list: never change it.
const WORDS: &str = "air arm art bag bar bed bit box boy bus car cat cup day dog ear egg end eye fan \
    fun gas hat ice job key law leg map net oil pen pot red row run sea set sky sun tax tea top toy \
    war way web win age aid aim bad big buy cut dry eat far fit fly hot low new old";

/// Each class has words of its own, so that no class hits another's cache.
pub fn make(shape: Synthetic, class: usize) -> Vec<Prompt> {
    let words: Vec<&str> = WORDS.split(' ').collect();
    let mut random = Random::new(0, Purpose::Words, [class as u64, 0]);
    let message = |role, length: u64, random: &mut Random| {
        let picks = (0..length).map(|_| words[(random.unit() * words.len() as f64) as usize]);
        json!({ "role": role, "content": picks.collect::<Vec<_>>().join(" ") })
    };
    let shared =
        (shape.shared_words > 0).then(|| message("system", shape.shared_words, &mut random));
    let prompt = |index| {
        // Evenly over the range, so that the mean is exact.
        let offset = (2 * index + 1) as f64 / shape.count as f64 - 1.0;
        let length =
            (shape.words - shape.shared_words) as f64 * (1.0 + offset * shape.spread / 100.0);
        let own = message("user", (length.round() as u64).max(1), &mut random);
        Prompt::new(shared.iter().cloned().chain([own]).collect(), Map::new())
    };
    (0..shape.count).map(prompt).collect()
}
