//! The results, as a table or as JSON.

use serde_json::json;
use tagwire::catalog;

use super::Test;
use super::sampler::Timing;
use crate::output;

const MODEL_NOTE: &str = "\nThe device is a software model: these are not the figures of a card.\n";

pub struct Figure {
    pub test: Test,
    pub device: &'static str,
    pub size: usize,
    pub timing: Timing,
}

impl Figure {
    fn unit(&self) -> &'static str {
        match self.test {
            Test::Rate => "Mmsg/s",
            Test::Bandwidth | Test::Duplex => "GB/s",
            _ => "ns",
        }
    }

    fn in_unit(&self, nanoseconds: f64) -> f64 {
        match self.test {
            Test::Rate => 1e3 / nanoseconds,
            Test::Bandwidth | Test::Duplex => self.size as f64 / nanoseconds,
            _ => nanoseconds,
        }
    }

    fn is_modelled(&self) -> bool {
        catalog::device(self.device).is_some_and(|device| device.model)
    }

    pub fn json(&self) -> String {
        let object = json!({
            "test": self.test.to_string(),
            "device": self.device,
            "model": self.is_modelled(),
            "size": self.size,
            "value": self.in_unit(self.timing.median),
            "p99": self.in_unit(self.timing.p99),
            "mean": self.in_unit(self.timing.mean),
            "unit": self.unit(),
            "operations": self.timing.operations,
        });
        format!("{object}\n")
    }

    fn row(&self) -> [String; 6] {
        let label = if self.is_modelled() { " (model)" } else { "" };
        [
            self.test.to_string(),
            format!("{}{label}", self.device),
            self.size.to_string(),
            three_digits(self.in_unit(self.timing.median)),
            three_digits(self.in_unit(self.timing.p99)),
            self.unit().into(),
        ]
    }
}

pub fn table(figures: &[Figure]) -> String {
    let heads = ["test", "device", "bytes", "median", "p99", "unit"];
    let rows: Vec<_> = figures.iter().map(Figure::row).collect();
    let modelled = figures.iter().any(Figure::is_modelled);
    output::table(heads, &[2, 3, 4], &rows) + if modelled { MODEL_NOTE } else { "" }
}

fn three_digits(value: f64) -> String {
    let decimals = (2.0 - value.log10().floor()).clamp(0.0, 6.0) as usize;
    format!("{value:.decimals$}")
}
