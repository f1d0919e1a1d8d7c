//! The hostile requests of the other suite, on both databases.

use crate::{
    site::Site,
    support::hostile::{fuzz_all_rpcs, start_fuzz_server},
};

#[tokio::test]
async fn postgresql_answers_hostile_values_as_sqlite_does() {
    let site = Site::new().await;
    let (sqlite, postgres) = tokio::join!(
        fuzz_all_rpcs(start_fuzz_server(None).await),
        fuzz_all_rpcs(start_fuzz_server(Some(&site.database_url)).await)
    );
    assert_eq!(sqlite.len(), postgres.len());
    sqlite.iter().zip(&postgres).for_each(|(sqlite, postgres)| assert_eq!(sqlite, postgres));
}
