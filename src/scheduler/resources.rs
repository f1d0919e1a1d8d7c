//! `Resources` is the scheduler's type for arithmetic on amounts of GPUs, CPU, memory and replicas.

use std::{
    array::from_fn,
    iter::Sum,
    ops::{Add, AddAssign, Sub, SubAssign},
};

use crate::domain::base::amount::ResourceAmount;

/// An amount of GPUs, CPU millicores, memory bytes and replicas, in that order. Each count may be negative, because
/// more can be in use, or promised, than exists. Arithmetic saturates.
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
        Self(from_fn(|dimension| combine(self.0[dimension], other.0[dimension])))
    }

    /// Converts to unsigned counts. A negative count becomes 0.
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

    /// The smaller count in each dimension.
    pub fn min(self, other: Self) -> Self {
        self.zip_with(other, i64::min)
    }

    pub fn with_gpus_at_most(mut self, gpus: i64) -> Self {
        self.0[0] = self.0[0].min(gpus);
        self
    }

    /// Whether this amount has enough of everything in `need`. A negative count does not matter in a dimension where
    /// `need` is 0.
    pub fn covers(self, need: Self) -> bool {
        self.0.iter().zip(need.0).all(|(available, needed)| needed == 0 || *available >= needed)
    }

    /// How many times `need` fits into this amount, up to `limit`.
    pub fn count_fitting(self, need: Self, limit: usize) -> usize {
        if !self.covers(need) || limit == 1 {
            return self.covers(need).into();
        }
        let needed_dimensions = self.0.iter().zip(need.0).filter(|(_, needed)| *needed > 0);
        needed_dimensions.fold(limit, |count, (available, needed)| count.min((available / needed) as usize))
    }

    /// Whether `extra` adds anything in a dimension where this amount falls short of `need`.
    pub fn is_shortfall_reduced_by(self, extra: Self, need: Self) -> bool {
        (0..4).any(|dimension| self.0[dimension] < need.0[dimension] && need.0[dimension] > 0 && extra.0[dimension] > 0)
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
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::default(), Add::add)
    }
}
