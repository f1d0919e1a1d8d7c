//! These tests check the loop that turns the event log into deliveries.

use serde_json::json;
use tokio::time::sleep;

use super::simulated_server::{MINUTE, SimulatedServer};
use crate::launcher::fake::ReplicaScript;

#[tokio::test]
async fn the_events_before_an_edit_of_the_directory_are_not_read_again_after_a_restart() {
    let server = SimulatedServer::start(1).await;
    sleep(MINUTE).await;
    let id = server.submit(json!({}), |_, _| ReplicaScript::RunUntilStopped).await;
    server.wait_for_running_attempt(id, 1).await;

    server.add_vc(json!({"name": "vision"})).await;
    sleep(MINUTE).await;
    let store = server.store.system();
    assert_eq!(store.notification_cursor().await.unwrap().event, store.last_event_seq().await.unwrap());
}
