//! Parses a PostgreSQL URL, which may list several hosts as libpq allows, and checks what is behind a host.

use std::{io::ErrorKind, time::Duration};

use sea_orm::{
    sqlx,
    sqlx::{ConnectOptions, Connection, PgConnection, Row, postgres::PgConnectOptions},
};
use tokio::time::timeout;

use crate::domain::{Error, Result, base::error::AtField};

/// How long a server waits for PostgreSQL to answer.
const QUERY_TIMEOUT: Duration = Duration::from_secs(5);
/// PostgreSQL's code for a database that does not exist.
const MISSING_DATABASE_CODE: &str = "3D000";
const SELECT_IS_READ_ONLY: &str = "SELECT current_setting('transaction_read_only')::boolean";

/// Returns one URL for each host in `url`. The parameter `target_session_attrs` is left out, because the server always
/// looks for the host that takes writes.
fn split_by_host(url: &str) -> Vec<String> {
    let (scheme, rest) = url.split_once("://").unwrap_or(("postgres", url));
    let (authority, rest) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
    let (credentials, hosts) = authority.split_at(authority.rfind('@').map_or(0, |at| at + 1));
    let (path, query) = rest.split_once('?').unwrap_or((rest, ""));
    let query = Vec::from_iter(query.split('&').filter(|pair| !pair.starts_with("target_session_attrs="))).join("&");
    hosts.split(',').map(|host| format!("{scheme}://{credentials}{host}{path}?{query}")).collect()
}

/// Returns the options for each host of `url`, in the order in which the hosts are tried. There is at least one.
pub fn parse_hosts(url: &str) -> Result<Vec<PgConnectOptions>> {
    let parse = |url: String| {
        let options = url.parse::<PgConnectOptions>().map_err(|error| error.to_string()).at_field("database_url")?;
        // PgBouncer refuses the parameter `extra_float_digits`, which has no effect on values that travel as binary.
        Ok(options.disable_statement_logging().extra_float_digits(None).application_name("marshalyard"))
    };
    split_by_host(url).into_iter().map(parse).collect()
}

pub async fn with_query_timeout<T>(work: impl Future<Output = sqlx::Result<T>>) -> sqlx::Result<T> {
    timeout(QUERY_TIMEOUT, work).await.unwrap_or_else(|elapsed| Err(sqlx::Error::Io(elapsed.into())))
}

/// Fails if PostgreSQL is a standby, or is a former primary that a failover has made read-only.
pub async fn check_writable(session: &mut PgConnection) -> sqlx::Result<()> {
    // The statement is not prepared, so that it also works through a pooler that `check_has_own_session` will refuse.
    if sqlx::raw_sql(SELECT_IS_READ_ONLY).fetch_one(session).await?.try_get(0)? {
        return Err(sqlx::Error::Configuration("this host is read-only; give the primary's address".into()));
    }
    Ok(())
}

/// Fails if `session` leads to a pooler in transaction mode. Such a pooler gives two clients the same PostgreSQL
/// process, or one client several, so advisory locks and LISTEN would not belong to the client that took them.
pub async fn check_has_own_session(session: &mut PgConnection, host: &PgConnectOptions) -> sqlx::Result<()> {
    let process_of = async |connection: &mut PgConnection| {
        sqlx::raw_sql("SELECT pg_backend_pid()").fetch_one(connection).await?.try_get::<i32, _>(0)
    };
    let mut other_session = host.connect().await?;
    let first = process_of(session).await?;
    let other = process_of(&mut other_session).await?;
    let later = [process_of(session).await?, process_of(session).await?];
    other_session.close().await?;

    if other == first || later != [first; 2] {
        let problem = "it is behind a pooler in transaction mode, where leader election cannot work. Give PgBouncer \
                       `pool_mode = session` for this database, or connect directly";
        return Err(sqlx::Error::Configuration(problem.into()));
    }
    Ok(())
}

/// Says for the operator why `host` cannot be used.
pub fn describe_failure(host: &PgConnectOptions, error: &sqlx::Error) -> String {
    let why = match (error, error.as_database_error()) {
        (_, Some(refusal)) if refusal.code().is_some_and(|code| code == MISSING_DATABASE_CODE) => {
            format!("{}; create it", refusal.message())
        }
        // The whole error would also name a line of PostgreSQL's source.
        (_, Some(refusal)) => refusal.message().to_owned(),
        (sqlx::Error::Configuration(problem), _) => problem.to_string(),
        (sqlx::Error::Io(error), _) if error.kind() == ErrorKind::NotFound && host.get_socket().is_none() => {
            "a file that `sslrootcert`, `sslcert` or `sslkey` names does not exist".to_owned()
        }
        (_, None) => error.to_string(),
    };
    format!("cannot use PostgreSQL at {}:{}: {why}", host.get_host(), host.get_port())
}

/// Connects to the first of `hosts` that takes writes.
pub async fn connect_to_primary(hosts: &[PgConnectOptions]) -> Result<(PgConnection, &PgConnectOptions)> {
    let mut failures = Vec::new();
    for host in hosts {
        let connect = async {
            let mut session = host.connect().await?;
            check_writable(&mut session).await?;
            Ok(session)
        };
        match with_query_timeout(connect).await {
            Ok(session) => return Ok((session, host)),
            Err(error) => failures.push(describe_failure(host, &error)),
        }
    }
    Err(Error::invalid("database_url", failures.join("; ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_host_of_a_url_gets_the_same_credentials_database_and_parameters() {
        let url =
            "postgresql://yard:a,b@one:5433,[::1]:5434,three/work?target_session_attrs=read-write&sslmode=require";
        let expected = ["one:5433", "[::1]:5434", "three"];
        assert_eq!(
            split_by_host(url),
            expected.map(|host| format!("postgresql://yard:a,b@{host}/work?sslmode=require"))
        );
        assert_eq!(parse_hosts(url).unwrap()[1].get_port(), 5434);
        assert_eq!(parse_hosts("postgres:///work?host=/run/postgresql").unwrap()[0].get_database(), Some("work"));
    }
}
