//! How long a page is, and pages of what the server holds in memory.

use super::Api;
use crate::domain::{Error, Result, tenancy::directory::DirectoryEntry};

const DEFAULT_PAGE_ROWS: u64 = 100;

impl Api {
    pub(super) fn effective_page_size(&self, page_size: i32) -> Result<u64> {
        let rows = u64::try_from(page_size).map_err(|_| Error::invalid("page_size", "must not be negative"))?;
        Ok(if rows == 0 { DEFAULT_PAGE_ROWS } else { rows }.min(self.limits.page_rows))
    }

    /// A page of `entries`, which are in the order of their keys, and the token of the next.
    pub(super) fn paginate<'a, E: DirectoryEntry + 'a>(
        &self,
        entries: impl IntoIterator<Item = &'a E>,
        page_size: i32,
        page_token: &str,
    ) -> Result<(Vec<E>, String)> {
        let rows = self.effective_page_size(page_size)?;
        let foreign = "it did not come from this call; pass the value from its last reply";
        let after = hex::decode(page_token).map_err(|_| Error::invalid("page_token", foreign))?;
        let (mut page, mut bytes) = (Vec::<E>::new(), 0);
        for entry in entries.into_iter().skip_while(|entry| entry.key().as_bytes() <= after.as_slice()) {
            bytes += entry.encoded_len() as u64;
            if let Some(last) = page.last().filter(|_| page.len() as u64 == rows || bytes > self.limits.page_bytes) {
                let token = hex::encode(last.key());
                return Ok((page, token));
            }
            page.push(entry.clone());
        }
        Ok((page, String::new()))
    }
}
