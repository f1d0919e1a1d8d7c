//! An ordered map whose keys are made of names.

use rpds::RedBlackTreeMapSync;

/// Each part ends with a line feed, which no name has. So keys that start with the same parts are neighbours.
pub fn join_key(parts: &[&str]) -> String {
    parts.iter().flat_map(|part| [part, "\n"]).collect()
}

#[derive(Debug)]
pub struct DirectoryTable<T>(RedBlackTreeMapSync<String, T>);

impl<T> Default for DirectoryTable<T> {
    fn default() -> Self {
        Self(RedBlackTreeMapSync::new_sync())
    }
}

impl<T> Clone for DirectoryTable<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> DirectoryTable<T> {
    pub fn get(&self, parts: &[&str]) -> Option<&T> {
        self.get_by_key(&join_key(parts))
    }

    /// In order, those whose keys start with `parts`.
    pub fn values_under(&self, parts: &[&str]) -> impl Iterator<Item = &T> + use<'_, T> {
        self.values_with_prefix(join_key(parts))
    }

    pub fn values_with_prefix(&self, start: String) -> impl Iterator<Item = &T> {
        self.0.range(start.clone()..).take_while(move |(key, _)| key.starts_with(&start)).map(|(_, value)| value)
    }

    pub(super) fn get_by_key(&self, key: &str) -> Option<&T> {
        self.0.get(key)
    }

    pub(super) fn set(&mut self, key: &str, value: Option<T>) {
        match value {
            Some(value) => self.0.insert_mut(key.to_owned(), value),
            None => drop(self.0.remove_mut(key)),
        }
    }
}
