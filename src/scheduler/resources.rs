//! `Resources` is the scheduler's type for arithmetic on amounts of GPUs, CPU, memory, replicas and extended resources.

use std::{
    array::from_fn,
    iter::Sum,
    ops::{Add, AddAssign, Sub, SubAssign},
};

use crate::domain::{
    base::amount::ResourceAmount,
    spec::extended_resources::{ExtendedAmounts, MAX_COUNTED, is_measured_in_bytes},
};

/// An amount of every resource that the scheduler counts. Each count may be negative, because more can be in use, or
/// promised, than exists. Arithmetic saturates.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Resources<const EXTENDED: usize = MAX_COUNTED> {
    /// GPUs, CPU millicores, memory bytes and replicas, in that order.
    standard: [i64; 4],
    /// Devices or mebibytes, in the order of `CountedResources`. The counts are small, because a scheduling cycle
    /// copies several amounts for each node and each task.
    extended: [i32; EXTENDED],
}

/// An amount without extended resources, which is all that quotas count. It is a third of the size of `Resources`.
pub type StandardResources = Resources<0>;

impl<const EXTENDED: usize> Default for Resources<EXTENDED> {
    fn default() -> Self {
        Self { standard: [0; 4], extended: [0; EXTENDED] }
    }
}

impl From<StandardResources> for Resources {
    fn from(resources: StandardResources) -> Self {
        Self { standard: resources.standard, ..Self::default() }
    }
}

/// The names of the extended resources that the scheduler counts. It ignores all others.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct CountedResources(pub Vec<String>);

/// The bytes or devices that a count of 1 stands for in `Resources::extended`.
fn extended_unit(name: &str) -> u64 {
    if is_measured_in_bytes(name) { 1 << 20 } else { 1 }
}

impl CountedResources {
    fn convert(&self, amounts: &ExtendedAmounts, divide: fn(u64, u64) -> u64) -> Resources {
        let mut resources: Resources = Resources::default();
        for (count, name) in resources.extended.iter_mut().zip(&self.0) {
            *count = divide(amounts.get(name), extended_unit(name)).try_into().unwrap_or(i32::MAX);
        }
        resources
    }

    /// Converts what a node offers, rounding down.
    pub fn offered(&self, amounts: &ExtendedAmounts) -> Resources {
        self.convert(amounts, u64::div_euclid)
    }

    /// Converts what a pod takes, rounding up.
    pub fn used(&self, amounts: &ExtendedAmounts) -> Resources {
        self.convert(amounts, u64::div_ceil)
    }

    /// The bytes or devices of one resource in `resources`. A negative count becomes 0.
    pub fn amount_of(&self, name: &str, resources: Resources) -> u64 {
        let count = self.0.iter().zip(resources.extended).find(|(counted, _)| *counted == name);
        count.map_or(0, |(_, count)| u64::from(count.max(0).unsigned_abs()) * extended_unit(name))
    }

    /// The first extended resource of which `available` has too little for `need`.
    pub fn first_lacking(&self, available: Resources, need: Resources) -> Option<&str> {
        self.0.iter().map(String::as_str).find(|name| self.amount_of(name, available) < self.amount_of(name, need))
    }
}

impl<const EXTENDED: usize> From<ResourceAmount> for Resources<EXTENDED> {
    fn from(ResourceAmount { gpus, cpu_millis, memory_bytes, replicas }: ResourceAmount) -> Self {
        let standard = [gpus, cpu_millis, memory_bytes, replicas].map(|count| count.try_into().unwrap_or(i64::MAX));
        Self { standard, ..Self::default() }
    }
}

impl<const EXTENDED: usize> Resources<EXTENDED> {
    pub const UNLIMITED: Self = Self { standard: [i64::MAX; 4], extended: [i32::MAX; EXTENDED] };

    fn zip_with(self, other: Self, standard: impl Fn(i64, i64) -> i64, extended: impl Fn(i32, i32) -> i32) -> Self {
        Self {
            standard: from_fn(|dimension| standard(self.standard[dimension], other.standard[dimension])),
            extended: from_fn(|dimension| extended(self.extended[dimension], other.extended[dimension])),
        }
    }

    /// Every count, the standard ones first.
    fn counts(self) -> impl Iterator<Item = i64> {
        self.standard.into_iter().chain(self.extended.into_iter().map(i64::from))
    }

    /// Converts the standard resources to unsigned counts. A negative count becomes 0.
    pub fn to_amount(self) -> ResourceAmount {
        let [gpus, cpu_millis, memory_bytes, replicas] = self.standard.map(|count| count.max(0).unsigned_abs());
        ResourceAmount { gpus, cpu_millis, memory_bytes, replicas }
    }

    pub fn gpus(self) -> i64 {
        self.standard[0]
    }

    pub fn cpu_millis(self) -> i64 {
        self.standard[1]
    }

    pub fn without_gpus(mut self) -> Self {
        self.standard[0] = 0;
        self
    }

    pub fn without_extended(self) -> Self {
        Self { standard: self.standard, ..Self::default() }
    }

    /// The smaller count in each dimension.
    pub fn min(self, other: Self) -> Self {
        self.zip_with(other, i64::min, i32::min)
    }

    pub fn with_gpus_at_most(mut self, gpus: i64) -> Self {
        self.standard[0] = self.standard[0].min(gpus);
        self
    }

    /// Whether this amount has enough of everything in `need`. A negative count does not matter in a dimension where
    /// `need` is 0.
    pub fn covers(self, need: Self) -> bool {
        // The extended counts are compared without branches, so that the compiler compares several at once.
        let extended = self.extended.iter().zip(need.extended);
        self.standard.iter().zip(need.standard).all(|(available, needed)| needed == 0 || *available >= needed)
            && extended.fold(true, |covers, (available, needed)| covers & ((needed == 0) | (*available >= needed)))
    }

    /// How many times `need` fits into this amount, up to `limit`.
    pub fn count_fitting(self, need: Self, limit: usize) -> usize {
        let covers = self.covers(need);
        if !covers || limit == 1 {
            return covers.into();
        }
        let needed_dimensions = self.counts().zip(need.counts()).filter(|(_, needed)| *needed > 0);
        needed_dimensions.fold(limit, |count, (available, needed)| count.min((available / needed) as usize))
    }

    /// Whether `extra` adds anything in a dimension where this amount falls short of `need`.
    pub fn is_shortfall_reduced_by(self, extra: Self, need: Self) -> bool {
        let mut dimensions = self.counts().zip(need.counts()).zip(extra.counts());
        dimensions.any(|((available, needed), extra)| available < needed && needed > 0 && extra > 0)
    }
}

impl<const EXTENDED: usize> Add for Resources<EXTENDED> {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.zip_with(other, i64::saturating_add, i32::saturating_add)
    }
}

impl<const EXTENDED: usize> Sub for Resources<EXTENDED> {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.zip_with(other, i64::saturating_sub, i32::saturating_sub)
    }
}

impl<const EXTENDED: usize> AddAssign for Resources<EXTENDED> {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl<const EXTENDED: usize> SubAssign for Resources<EXTENDED> {
    fn sub_assign(&mut self, other: Self) {
        *self = *self - other;
    }
}

impl<const EXTENDED: usize> Sum for Resources<EXTENDED> {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::default(), Add::add)
    }
}
