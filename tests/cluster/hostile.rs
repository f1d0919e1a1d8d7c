//! This test sends the same malformed requests to a server on SQLite and to a server on PostgreSQL, and compares the
//! answers.

use crate::{
    site::Site,
    support::hostile::{fuzz_all_rpcs, start_fuzz_server},
};

#[tokio::test]
async fn postgresql_answers_hostile_values_as_sqlite_does() {
    let site = Site::new_without_pods().await;
    let (sqlite, postgres) = tokio::join!(
        fuzz_all_rpcs(start_fuzz_server(None).await),
        fuzz_all_rpcs(start_fuzz_server(Some(&site.database_url)).await)
    );

    assert_eq!(sqlite.len(), postgres.len());
    for (sqlite_answer, postgres_answer) in sqlite.iter().zip(&postgres) {
        assert_eq!(sqlite_answer, postgres_answer);
    }
}
