//! The binary, driven as users drive it. `real::` needs the servers that `ci/test` installs.

mod bad_input;
mod captures;
mod cheats;
mod compare;
mod connecting;
mod cures;
mod extend;
mod gate;
mod gpu;
mod harness;
mod layers;
mod load;
mod order;
mod outcomes;
mod pages;
mod pins;
mod quality;
mod real;
mod retest;
mod schemas;
mod secrets;
mod signing;
mod stopping;
mod stored;
mod storms;
mod traffic;
