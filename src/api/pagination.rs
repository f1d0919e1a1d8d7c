//! Decides the size of a page, and pages through lists that the server holds in memory.

use super::Api;
use crate::domain::{Error, Result, tenancy::directory::KeyedMessage};

const DEFAULT_PAGE_ROWS: u64 = 100;

impl Api {
    /// Returns how many rows a page may have, given a request's `page_size`. A `page_size` of 0 selects the default,
    /// and the result never exceeds `limits.page_rows`.
    pub(super) fn effective_page_size(&self, page_size: i32) -> Result<u64> {
        let rows = u64::try_from(page_size).map_err(|_| Error::invalid("page_size", "must not be negative"))?;
        Ok(if rows == 0 { DEFAULT_PAGE_ROWS } else { rows }.min(self.limits.page_rows))
    }

    /// Returns one page of `entries` and the token of the next page, which is empty after the last page. `entries` must
    /// be sorted by key, because a token is the key of a page's last entry, in hexadecimal.
    pub(super) fn paginate<'a, E: KeyedMessage + 'a>(
        &self,
        entries: impl IntoIterator<Item = &'a E>,
        page_size: i32,
        page_token: &str,
    ) -> Result<(Vec<E>, String)> {
        let max_rows = self.effective_page_size(page_size)?;
        let problem = "the token did not come from this call; pass next_page_token from the previous reply";
        let after_key = hex::decode(page_token).map_err(|_| Error::invalid("page_token", problem))?;

        let mut page = Vec::<E>::new();
        let mut bytes = 0;
        for entry in entries.into_iter().skip_while(|entry| entry.key().as_bytes() <= after_key.as_slice()) {
            bytes += entry.encoded_len() as u64;
            let is_full = page.len() as u64 == max_rows || bytes > self.limits.page_bytes;
            if is_full && let Some(last) = page.last() {
                let token = hex::encode(last.key());
                return Ok((page, token));
            }
            page.push(entry.clone());
        }
        Ok((page, String::new()))
    }
}
