//! The transfer layer on any two cabled cards. MTHCA_TEST_DEVICES works as for the verbs tests.

#[path = "../support/mod.rs"]
mod support;

mod cache;
mod exposures;
mod futures;
mod messages;
mod transfers;
