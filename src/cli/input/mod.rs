//! Turns spec files, settings files and flag values into API messages.

pub(crate) mod draft;
pub(crate) mod message_reader;
pub(crate) mod time_flag;
