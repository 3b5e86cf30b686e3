//! The common models of GPU, with NVIDIA's figures for them.

use Peers::{NvLink, Pcie, ThroughHost};

/// A model of GPU. The default stands for those that are not listed: an H100 without NVLink.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    rkyv::Archive,
    rkyv::Serialize,
    rkyv::Deserialize,
)]
pub struct Card(u8);

pub struct Datasheet {
    /// What `troupe plan --devices` calls it.
    pub name: &'static str,
    /// Matched whole, since the name of a MIG partition begins with that of its GPU.
    driver_name: &'static str,
    /// Its compute capability, as in `sm_90`.
    pub architecture: u32,
    pub memory_gib: u64,
    /// Dense TFLOP/s with sums in f32: of f32 without TF32, of 16 bits, and of FP8 if it has that.
    pub tflops: [f64; 3],
    pub memory_gb_per_second: f64,
    /// The generation of its PCIe bus, which has 16 lanes.
    pub pcie: i32,
    pub peers: Peers,
}

/// How one GPU reaches the others of its machine.
#[derive(Clone, Copy, PartialEq)]
pub enum Peers {
    /// With this many GB/s in each direction.
    NvLink(f64),
    Pcie,
    /// It has no peer access, so each copy crosses the bus twice.
    ThroughHost,
}

const fn card(
    [name, driver_name]: [&'static str; 2],
    architecture: u32,
    memory_gib: u64,
    tflops: [f64; 3],
    memory_gb_per_second: f64,
    pcie: i32,
    peers: Peers,
) -> Datasheet {
    Datasheet {
        name,
        driver_name,
        architecture,
        memory_gib,
        tflops,
        memory_gb_per_second,
        pcie,
        peers,
    }
}

#[rustfmt::skip]
const CARDS: [Datasheet; 18] = [
    card(["", ""], 90, 80, [67.0, 989.0, 1979.0], 3350.0, 5, Pcie),
    card(["H100", "NVIDIA H100 80GB HBM3"], 90, 80, [67.0, 989.0, 1979.0], 3350.0, 5, NvLink(450.0)),
    card(["H100-PCIe", "NVIDIA H100 PCIe"], 90, 80, [51.0, 756.0, 1513.0], 2000.0, 5, Pcie),
    // Its memory is rated as an H100's, since the planner's estimates hold on it at that rate.
    card(["H200", "NVIDIA H200"], 90, 140, [67.0, 989.0, 1979.0], 3350.0, 5, NvLink(450.0)),
    card(["B200", "NVIDIA B200"], 100, 179, [75.0, 2250.0, 4500.0], 8000.0, 5, NvLink(900.0)),
    card(["A100", "NVIDIA A100-SXM4-80GB"], 80, 80, [19.5, 312.0, 0.0], 2039.0, 4, NvLink(300.0)),
    card(["A100-40GB", "NVIDIA A100-SXM4-40GB"], 80, 40, [19.5, 312.0, 0.0], 1555.0, 4, NvLink(300.0)),
    card(["A100-PCIe", "NVIDIA A100 80GB PCIe"], 80, 80, [19.5, 312.0, 0.0], 1935.0, 4, Pcie),
    card(["A100-PCIe-40GB", "NVIDIA A100-PCIE-40GB"], 80, 40, [19.5, 312.0, 0.0], 1555.0, 4, Pcie),
    card(["L40S", "NVIDIA L40S"], 89, 45, [91.6, 362.0, 733.0], 864.0, 4, Pcie),
    card(["L4", "NVIDIA L4"], 89, 22, [30.3, 121.0, 242.0], 300.0, 4, Pcie),
    card(["A10", "NVIDIA A10"], 86, 22, [31.2, 125.0, 0.0], 600.0, 4, Pcie),
    card(["A6000", "NVIDIA RTX A6000"], 86, 48, [38.7, 155.0, 0.0], 768.0, 4, Pcie),
    card(["RTX3090", "NVIDIA GeForce RTX 3090"], 86, 24, [35.6, 71.0, 0.0], 936.0, 4, ThroughHost),
    card(["RTX4090", "NVIDIA GeForce RTX 4090"], 89, 24, [82.6, 165.0, 330.0], 1008.0, 4, ThroughHost),
    card(["RTX5090", "NVIDIA GeForce RTX 5090"], 120, 32, [105.0, 210.0, 419.0], 1792.0, 5, ThroughHost),
    card(["T4", "Tesla T4"], 75, 15, [8.1, 65.0, 0.0], 320.0, 3, Pcie),
    // The H100 of Meta's Grand Teton, with HBM2e and 500 W. Its rates are not published, but lie between
    // those of the SXM and the NVL. These are the NVL's.
    card(["H100-96GB", "NVIDIA H100"], 90, 95, [60.0, 835.0, 1671.0], 2400.0, 5, NvLink(450.0)),
];

impl Card {
    pub const H100: Self = Self(1);

    pub fn all() -> impl Iterator<Item = Self> {
        (1..CARDS.len() as u8).map(Self)
    }

    /// The card that a user calls `name`, in any letter case and with any spaces or hyphens.
    pub fn named(name: &str) -> Option<Self> {
        let plain = |name: &str| name.replace([' ', '-'], "").to_lowercase();
        Self::all().find(|card| plain(card.datasheet().name) == plain(name))
    }

    pub fn with_driver_name(name: &str) -> Option<Self> {
        Self::all().find(|card| card.datasheet().driver_name == name)
    }

    pub fn datasheet(self) -> &'static Datasheet {
        &CARDS[usize::from(self.0)]
    }
}
