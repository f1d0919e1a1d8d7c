//! An amount that may be negative: more can be in use, or promised, than there is.

use std::{
    array::from_fn,
    iter::Sum,
    ops::{Add, AddAssign, Sub, SubAssign},
};

use crate::domain::base::amount::ResourceAmount;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Resources([i64; 4]);

impl From<ResourceAmount> for Resources {
    fn from(ResourceAmount { gpus, cpu_millis, memory_bytes, replicas }: ResourceAmount) -> Self {
        Self([gpus, cpu_millis, memory_bytes, replicas].map(|count| count.try_into().unwrap_or(i64::MAX)))
    }
}

impl Resources {
    pub const UNLIMITED: Self = Self([i64::MAX; 4]);

    fn zip_with(self, other: Self, combine: impl Fn(i64, i64) -> i64) -> Self {
        Self(from_fn(|part| combine(self.0[part], other.0[part])))
    }

    pub fn to_amount(self) -> ResourceAmount {
        let [gpus, cpu_millis, memory_bytes, replicas] = self.0.map(|count| count.max(0).unsigned_abs());
        ResourceAmount { gpus, cpu_millis, memory_bytes, replicas }
    }

    pub fn gpus(self) -> i64 {
        self.0[0]
    }

    pub fn cpu_millis(self) -> i64 {
        self.0[1]
    }

    pub fn without_gpus(mut self) -> Self {
        self.0[0] = 0;
        self
    }

    pub fn min(self, other: Self) -> Self {
        self.zip_with(other, i64::min)
    }

    pub fn with_gpus_at_most(mut self, gpus: i64) -> Self {
        self.0[0] = self.0[0].min(gpus);
        self
    }

    /// A debt in what `need` does not need is no matter.
    pub fn covers(self, need: Self) -> bool {
        self.0.iter().zip(need.0).all(|(have, need)| need == 0 || *have >= need)
    }

    /// How often it covers `need`, up to `most`.
    pub fn count_fitting(self, need: Self, most: usize) -> usize {
        if !self.covers(need) || most == 1 {
            return self.covers(need).into();
        }
        let parts = self.0.iter().zip(need.0).filter(|(_, need)| *need > 0);
        parts.fold(most, |most, (have, need)| most.min((have / need) as usize))
    }

    /// Whether `more` has anything that it lacks of `need`.
    pub fn is_shortfall_reduced_by(self, more: Self, need: Self) -> bool {
        (0..4).any(|part| self.0[part] < need.0[part] && need.0[part] > 0 && more.0[part] > 0)
    }
}

impl Add for Resources {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.zip_with(other, i64::saturating_add)
    }
}

impl Sub for Resources {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.zip_with(other, i64::saturating_sub)
    }
}

impl AddAssign for Resources {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl SubAssign for Resources {
    fn sub_assign(&mut self, other: Self) {
        *self = *self - other;
    }
}

impl Sum for Resources {
    fn sum<I: Iterator<Item = Self>>(rooms: I) -> Self {
        rooms.fold(Self::default(), Add::add)
    }
}
