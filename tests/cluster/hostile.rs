//! The hostile requests of the other suite, on both databases.

use crate::{
    site::Site,
    support::hostile::{answers, target},
};

#[tokio::test]
async fn postgresql_answers_hostile_values_as_sqlite_does() {
    let site = Site::new().await;
    let (sqlite, postgres) = tokio::join!(answers(target(None).await), answers(target(Some(&site.database_url)).await));
    assert_eq!(sqlite.len(), postgres.len());
    sqlite.iter().zip(&postgres).for_each(|(sqlite, postgres)| assert_eq!(sqlite, postgres));
}
