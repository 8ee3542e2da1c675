//! One engine's prefix cache, which stores each part of a prompt once however many requests use it.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::hash::{BuildHasherDefault, Hasher};

/// A stretch of a prompt that other requests may have too, such as a system message. A prompt's
/// last part has no set length: it takes the rest of the prompt, and then the answer.
#[derive(Clone, Copy)]
pub struct Part {
    pub key: u64,
    pub tokens: u64,
}

#[derive(Default)]
pub struct Cache {
    entries: HashMap<u64, Entry, BuildHasherDefault<KeyHasher>>,
    /// The keys of the entries that no request holds, in the order of their release.
    idle: BTreeMap<u64, u64>,
    releases: u64,
    idle_tokens: u64,
    /// The tokens of the entries that requests hold.
    pub held_tokens: u64,
    /// Where each slot has its own cache, a free slot still holds its last prompt.
    in_free_slots: VecDeque<Vec<Part>>,
}

#[derive(Default)]
struct Entry {
    /// This many of the part's first tokens have been computed.
    tokens: u64,
    holders: u64,
    released: u64,
}

/// Keys are our own hashes or numbers, so they need no hash that resists an attacker, only a fast one.
#[derive(Default)]
struct KeyHasher(u64);

impl Hasher for KeyHasher {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_u64(byte.into()));
    }

    fn write_u64(&mut self, key: u64) {
        self.0 = (self.0 ^ key).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

/// Yields each part's key, and how many of the prompt's first `tokens` lie in that part.
fn split(parts: &[Part], mut tokens: u64) -> impl Iterator<Item = (u64, u64)> {
    parts.iter().enumerate().map(move |(index, part)| {
        let own = if index + 1 == parts.len() { tokens } else { part.tokens.min(tokens) };
        tokens -= own;
        (part.key, own)
    })
}

impl Cache {
    /// Counts the prompt's first tokens that other requests hold, and that so need no more room.
    pub(super) fn held_by_others(&self, parts: &[Part], tokens: u64) -> u64 {
        let held = split(parts, tokens).map_while(|(key, wanted)| {
            Some(self.entries.get(&key).filter(|entry| entry.holders > 0)?.tokens.min(wanted))
        });
        held.sum()
    }

    /// Keeps the parts from being evicted, and returns how many of the first `tokens` were there.
    pub(super) fn hold(&mut self, parts: &[Part], tokens: u64) -> u64 {
        let (mut found, mut is_unbroken) = (0, true);
        for (key, wanted) in split(parts, tokens) {
            let entry = self.entries.entry(key).or_default();
            let usable = if is_unbroken { entry.tokens.min(wanted) } else { 0 };
            if entry.holders == 0 {
                self.idle.remove(&entry.released);
                self.idle_tokens -= std::mem::replace(&mut entry.tokens, usable);
                self.held_tokens += usable;
            }
            entry.holders += 1;
            (found, is_unbroken) = (found + usable, is_unbroken && usable == wanted);
        }
        found
    }

    /// Stores the first `tokens` of a prompt that is held.
    pub(super) fn store(&mut self, parts: &[Part], tokens: u64) {
        for (key, computed) in split(parts, tokens).filter(|&(_, computed)| computed > 0) {
            if let Some(entry) = self.entries.get_mut(&key).filter(|one| one.tokens < computed) {
                self.held_tokens += computed - std::mem::replace(&mut entry.tokens, computed);
            }
        }
    }

    /// Lets go of a prompt. Its first `tokens` stay cached until their room is needed.
    pub(super) fn release(&mut self, parts: &[Part], tokens: u64) {
        // A prompt's last part gets the lowest number, because it is the first to be evicted.
        self.releases += parts.len() as u64;
        for ((key, computed), place) in split(parts, tokens).zip(0..) {
            let Some(entry) = self.entries.get_mut(&key) else { continue };
            entry.holders -= 1;
            if entry.holders == 0 {
                self.held_tokens -= entry.tokens;
                (entry.tokens, entry.released) =
                    (entry.tokens.max(computed), self.releases - place);
                self.idle_tokens += entry.tokens;
                self.idle.insert(entry.released, key);
            }
        }
    }

    /// Stores a prompt in the slot that its request leaves.
    pub(super) fn leave_in_slot(&mut self, parts: &[Part], tokens: u64) {
        self.store(parts, tokens);
        self.in_free_slots.push_back(parts.to_vec());
    }

    /// Gives a request the slot that holds its own prompt, or else the one that has been free
    /// longest. `free_slots` remain after that.
    pub(super) fn take_slot(&mut self, parts: &[Part], free_slots: u64) {
        let own_key = |parts: &[Part]| parts.last().map(|part| part.key);
        let own = self.in_free_slots.iter().position(|left| own_key(left) == own_key(parts));
        let oldest = (self.in_free_slots.len() as u64 > free_slots).then_some(0);
        if let Some(displaced) = own.or(oldest).and_then(|slot| self.in_free_slots.remove(slot)) {
            self.release(&displaced, 0);
        }
    }

    /// Forgets every prompt that no running request holds.
    pub(super) fn empty(&mut self) {
        while let Some(left) = self.in_free_slots.pop_front() {
            self.release(&left, 0);
        }
        self.evict_down_to(0);
    }

    /// Evicts what has been idle longest, from its end, until the rest fits `room`.
    pub(super) fn evict_down_to(&mut self, room: u64) {
        while self.idle_tokens > room
            && let Some(oldest) = self.idle.first_entry()
            && let Some(entry) = self.entries.get_mut(oldest.get())
        {
            let evicted = entry.tokens.min(self.idle_tokens - room);
            entry.tokens -= evicted;
            self.idle_tokens -= evicted;
            if entry.tokens == 0 {
                self.entries.remove(&oldest.remove());
            }
        }
    }
}
