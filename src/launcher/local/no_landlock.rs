//! Stands in for `landlock` on a system other than Linux, where no process can be confined.

use std::{convert::Infallible, io, path::Path};

/// What a rule would allow beneath its path.
#[derive(Debug, Clone, Copy)]
pub enum Rights {
    Read,
    ReadWriteExisting,
    Write,
    WriteWithoutListing,
}

/// A set of rules. No value of this type can exist, because `new` always fails.
pub struct Rules(Infallible);

impl Rules {
    pub fn new() -> io::Result<Self> {
        Err(io::Error::other("confinement needs Linux"))
    }

    pub fn allow(&mut self, _: &Path, _: Rights) -> io::Result<()> {
        match self.0 {}
    }

    pub fn enforce(&self) -> io::Result<()> {
        match self.0 {}
    }
}
