//! The binary, driven as users drive it. `real::` needs the servers that `ci/test` installs.

mod bad_input;
mod captures;
mod connecting;
mod cures;
mod gpu;
mod harness;
mod layers;
mod load;
mod order;
mod outcomes;
mod pins;
mod real;
mod secrets;
mod stopping;
mod stored;
mod storms;
