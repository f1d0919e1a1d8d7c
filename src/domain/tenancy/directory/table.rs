//! Provides the ordered map in which the directory keeps each kind of entry, such as users or tokens. A key is a list
//! of names.

use rpds::RedBlackTreeMapSync;

/// Joins names into a key. Each part ends with a line feed, which no name contains, so the keys that start with the
/// same parts are next to each other.
pub fn join_key(parts: &[&str]) -> String {
    let mut key = String::with_capacity(parts.iter().map(|part| part.len() + 1).sum());
    key.extend(parts.iter().flat_map(|part| [part, "\n"]));
    key
}

/// An ordered map from keys made by [`join_key`] to values. A clone is cheap, because it shares the unchanged entries.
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

    /// The values whose keys start with these whole `parts`, in the order of their keys. An empty `parts` yields all
    /// values.
    pub fn values_under(&self, parts: &[&str]) -> impl Iterator<Item = &T> + use<'_, T> {
        self.values_with_prefix(join_key(parts))
    }

    /// The values whose keys start with `prefix`, which may end in the middle of a part.
    pub fn values_with_prefix(&self, prefix: String) -> impl Iterator<Item = &T> {
        self.0.range(prefix.clone()..).take_while(move |(key, _)| key.starts_with(&prefix)).map(|(_, value)| value)
    }

    pub fn get_by_key(&self, key: &str) -> Option<&T> {
        self.0.get(key)
    }

    /// Sets the value of `key`, or removes the key if `value` is `None`.
    pub(super) fn set(&mut self, key: &str, value: Option<T>) {
        match value {
            Some(value) => self.0.insert_mut(key.to_owned(), value),
            None => drop(self.0.remove_mut(key)),
        }
    }
}
