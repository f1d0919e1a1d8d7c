//! Holds an admin's prices, and works out what a record of usage costs.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::{
    domain::{base::amount::ANY_GPU_TYPE, quoted},
    proto::UsageRecord,
};

/// The `prices` section of the configuration. All prices are in one currency, which the server need not know.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Prices {
    /// The price of one GPU for an hour, by GPU type. The key `any` covers the types that are not listed.
    gpu_hour: BTreeMap<String, Price>,
    /// The price of one core for an hour.
    cpu_hour: Price,
    memory_gib_hour: Price,
}

/// A finite amount of money that is not negative.
#[derive(Debug, Clone, Copy, Default, Deserialize)]
#[serde(try_from = "String")]
struct Price(f64);

impl TryFrom<String> for Price {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let price = text.trim().parse().ok().filter(|price| (0.0..1e12).contains(price));
        price.map(Self).ok_or_else(|| format!("{} is not a price; write it like 2.50, with no currency", quoted(&text)))
    }
}

impl Prices {
    /// Returns what `record` costs, or `None` if it has GPU-hours of a type that has no price.
    pub fn cost_of(&self, record: &UsageRecord) -> Option<f64> {
        let gpu_price = self.gpu_hour.get(&record.gpu_type).or(self.gpu_hour.get(ANY_GPU_TYPE));
        let gpu_cost = if record.gpu_hours > 0.0 { record.gpu_hours * gpu_price?.0 } else { 0.0 };
        Some(gpu_cost + record.cpu_hours * self.cpu_hour.0 + record.memory_gib_hours * self.memory_gib_hour.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::base::yaml::read_settings;

    #[test]
    fn each_resource_is_charged_at_its_price_and_an_unpriced_gpu_type_has_no_cost() {
        let prices = |text: &str| read_settings::<Prices>(text.as_bytes());
        let record = |gpu_type: &str, gpu_hours| UsageRecord {
            gpu_type: gpu_type.into(),
            gpu_hours,
            cpu_hours: 8.0,
            memory_gib_hours: 16.0,
            ..UsageRecord::default()
        };

        let by_type = prices("{gpu_hour: {a100: 2.5}, cpu_hour: 0.25, memory_gib_hour: '0.0625'}").unwrap();
        assert_eq!(by_type.cost_of(&record("a100", 10.0)), Some(28.0));
        assert_eq!(by_type.cost_of(&record("", 0.0)), Some(3.0));
        assert_eq!(by_type.cost_of(&record("h100", 10.0)), None);
        assert_eq!(prices("gpu_hour: {a100: 2.5, any: 1}").unwrap().cost_of(&record("h100", 10.0)), Some(10.0));
        for price in ["-1", "$2", "2,50", ".nan", "inf"] {
            assert!(prices(&format!("cpu_hour: '{price}'")).is_err(), "{price}");
        }
    }
}
