//! An amount that may be negative: more can be in use, or promised, than there is.

use std::{
    array::from_fn,
    iter::Sum,
    ops::{Add, AddAssign, Sub, SubAssign},
};

use crate::domain::amount::Amount;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Room([i64; 4]);

impl From<Amount> for Room {
    fn from(Amount { gpus, cpu_millis, memory_bytes, replicas }: Amount) -> Self {
        Self([gpus, cpu_millis, memory_bytes, replicas].map(|count| count.try_into().unwrap_or(i64::MAX)))
    }
}

impl Room {
    pub const PLENTY: Self = Self([i64::MAX; 4]);

    fn zip(self, other: Self, combine: impl Fn(i64, i64) -> i64) -> Self {
        Self(from_fn(|part| combine(self.0[part], other.0[part])))
    }

    pub fn amount(self) -> Amount {
        let [gpus, cpu_millis, memory_bytes, replicas] = self.0.map(|count| count.max(0).unsigned_abs());
        Amount { gpus, cpu_millis, memory_bytes, replicas }
    }

    pub fn gpus(self) -> i64 {
        self.0[0]
    }

    pub fn cpu(self) -> i64 {
        self.0[1]
    }

    pub fn without_gpus(mut self) -> Self {
        self.0[0] = 0;
        self
    }

    pub fn min(self, other: Self) -> Self {
        self.zip(other, i64::min)
    }

    pub fn with_at_most(mut self, gpus: i64) -> Self {
        self.0[0] = self.0[0].min(gpus);
        self
    }

    /// A debt in what `need` does not need is no matter.
    pub fn covers(self, need: Self) -> bool {
        self.0.iter().zip(need.0).all(|(have, need)| need == 0 || *have >= need)
    }

    /// How often it covers `need`, up to `most`.
    pub fn times(self, need: Self, most: usize) -> usize {
        if !self.covers(need) || most == 1 {
            return self.covers(need).into();
        }
        let parts = self.0.iter().zip(need.0).filter(|(_, need)| *need > 0);
        parts.fold(most, |most, (have, need)| most.min((have / need) as usize))
    }

    /// Whether `more` has anything that it lacks of `need`.
    pub fn gains_by(self, more: Self, need: Self) -> bool {
        (0..4).any(|part| self.0[part] < need.0[part] && need.0[part] > 0 && more.0[part] > 0)
    }
}

impl Add for Room {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.zip(other, i64::saturating_add)
    }
}

impl Sub for Room {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.zip(other, i64::saturating_sub)
    }
}

impl AddAssign for Room {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl SubAssign for Room {
    fn sub_assign(&mut self, other: Self) {
        *self = *self - other;
    }
}

impl Sum for Room {
    fn sum<I: Iterator<Item = Self>>(rooms: I) -> Self {
        rooms.fold(Self::default(), Add::add)
    }
}
