//! Hosts that differ: their PCI settings, IOMMUs and huge pages.

use std::fs;

use mthca::sim::Model;
use mthca::{Error, OpenOptions, access};
use mthca_abi::card::pci::{capability, config};

use crate::support::*;

#[test]
fn pci_settings_that_the_reset_clears_are_back_after_the_open() {
    stepped(|fabric| {
        let card = card(fabric, 0);
        // Reads of 4096 bytes, in the PCI-X command or in the device control register.
        let reads = match card.model() {
            Model::Tavor => (0x70 + capability::PCIX_COMMAND, 0x002c),
            _ => (0x60 + capability::EXPRESS_DEVICE_CONTROL, 0x5010),
        };
        let settings = [reads, (config::CACHE_LINE, 0x10u16)];
        let now = || {
            settings.map(|(offset, _)| {
                let mut value = [0; 2];
                card.read_config(offset, &mut value);
                (offset, u16::from_le_bytes(value))
            })
        };
        assert!(now().iter().all(|default| !settings.contains(default)));
        let earlier_owner = card.attach().unwrap();
        settings
            .iter()
            .for_each(|(at, value)| earlier_owner.config_write(*at, &value.to_le_bytes()));
        drop(earlier_owner);

        let _device = OpenOptions::new().open_simulated(&card).unwrap();
        assert_eq!(now(), settings);
    });
}

#[test]
fn a_card_whose_memory_lies_above_4_gib_works() {
    simulate(
        |builder| builder.stepped().high_card_memory(),
        |fabric| {
            let (mut a, mut b) = Cards::open(fabric).connect();
            pass_a_message(&mut a, &mut b);
            // A read takes an entry in the card's memory.
            let region = b.pd.register_region(b"high".to_vec(), access::Read).unwrap();
            a.tx.read(a.buffer(&[0; 4]), region.remote(), 1).unwrap();
            assert_eq!(bytes(&a.succeeds(1)), b"high");
        },
    );
}

#[test]
fn without_enough_huge_pages_memory_is_ordinary_says_so_and_has_no_file() {
    let line_of = |path, wanted: &dyn Fn(&str) -> bool| {
        fs::read_to_string(path).unwrap().lines().find(|line| wanted(line)).unwrap().to_owned()
    };
    let free = line_of("/proc/meminfo", &|line| line.starts_with("HugePages_Free"));
    let free: usize = free.split_whitespace().last().unwrap().parse().unwrap();
    stepped(|fabric| {
        // Run once first: tracing could switch off a message that another thread came to earlier.
        let allocate = || {
            let pd = Cards::open(fabric).a.protection_domain().unwrap();
            [(); 2].map(|()| pd.region((free + 1) << 21, access::Read).unwrap())
        };
        drop(allocate());
        let log = tempfile::NamedTempFile::new().unwrap();
        let logger = tracing_subscriber::fmt()
            .with_max_level(tracing::Level::INFO)
            .with_writer(log.reopen().unwrap());
        let [region, _] = tracing::subscriber::with_default(logger.finish(), allocate);
        // Once for each card. Tavor also has mailboxes of their own while it starts.
        let reports = fs::read_to_string(log).unwrap().matches("no huge pages are free").count();
        assert!((1..=4).contains(&reports), "{reports}");

        let mapping = line_of("/proc/self/maps", &|line| {
            let mut ends =
                line.split(['-', ' ']).map(|end| usize::from_str_radix(end, 16).unwrap());
            (ends.next().unwrap()..ends.next().unwrap())
                .contains(&region.as_slice().as_ptr().addr())
        });
        assert!(!mapping.contains('/'), "{mapping}");
    });
}

#[test]
fn memory_at_a_47_bit_address_gets_a_bus_address_that_a_narrow_iommu_allows() {
    for bits in [32, 39] {
        simulate(
            |builder| builder.stepped().iommu_bits(bits),
            |fabric| {
                let (mut a, mut b) = Cards::open(fabric).connect();
                // Large enough for the allocator to map it, at the top of the address space.
                let buffer = b.pd.register(vec![0; 64 << 20]).unwrap();
                assert!(buffer.as_ptr().addr() >> 46 == 1 && buffer.address() >> bits == 0);
                b.offer(buffer, 1);
                a.tx.send_inline(b"narrow", 2).unwrap();
                assert_eq!(bytes(&b.succeeds(1)), b"narrow");
            },
        );
    }
}

/// The IOMMU refuses its hole, and the card a mapping over its own memory.
#[test]
fn bus_addresses_go_round_the_reserved_hole_and_run_out_with_a_named_error() {
    simulate(
        |builder| builder.stepped().iommu_bits(32),
        |fabric| {
            let pd = Cards::open(fabric).a.protection_domain().unwrap();
            let all: Vec<_> = std::iter::from_fn(|| pd.buffer(16 << 20).ok()).collect();
            assert!(all.iter().any(|buffer| buffer.address() == 0xff00_0000));
            let error = pd.buffer(16 << 20).unwrap_err();
            assert!(error.to_string().starts_with("no bytes of bus address space"), "{error}");
        },
    );
}

#[test]
fn a_large_region_takes_one_mapping_and_the_limit_on_mappings_is_named() {
    simulate(
        |builder| builder.stepped().mapping_limit(64),
        |fabric| {
            let pd = Cards::open(fabric).a.protection_domain().unwrap();
            let mappings = || card(fabric, 0).usage().dma_mappings;
            let before = mappings();
            let _large = pd.region(1 << 30, access::Write).unwrap();
            assert_eq!(mappings(), before + 1);
            let _small: Vec<_> = (0..1000).map(|_| pd.buffer(1).unwrap()).collect();

            let mut all: Vec<_> = std::iter::from_fn(|| pd.register(vec![1]).ok()).collect();
            let refused = pd.register(vec![2]).unwrap_err();
            assert!(matches!(refused.error, Error::Exhausted { total: 64, .. }), "{refused}");
            assert!(refused.to_string().contains("dma_entry_limit"));
            all.pop();
            assert_eq!(pd.register(refused.returned).unwrap()[..], [2]);
        },
    );
}
