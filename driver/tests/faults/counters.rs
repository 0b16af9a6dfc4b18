//! Firmware that will not clear the port counters.

use std::time::Duration;

use mthca::OpenOptions;
use mthca::sim::Model;
use mthca_test_support::*;

use crate::trial::{Trial, log};

#[test]
fn a_refused_clear_is_logged_once_and_the_card_goes_on() {
    for &model in Model::ALL {
        Trial::new(model).run(|fabric| {
            let card = card(fabric, 0);
            card.refuse_counter_clears(true);
            let device = OpenOptions::new().open_simulated(&card).unwrap();
            for _ in 0..20 {
                assert!(card.add_to_counters(1, [1; 16]));
                fabric.advance(Duration::from_secs(1));
            }
            let counters = port(&device).counters().unwrap();
            assert_eq!((counters.symbol_errors, counters.buffer_overruns), (20, 15));
            assert_eq!(log().matches("cannot read or clear the counters").count(), 1);
        });
    }
}
