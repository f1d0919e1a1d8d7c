//! This test calls the API with nothing but grpcurl and server reflection, using the commands in the docs.

use tokio::process::Command;

use crate::{site::Site, support::*};

#[tokio::test]
async fn the_commands_of_the_grpcurl_page_work_and_cover_every_service() {
    let (site, admin) = Site::started().await;
    let commands = doc_code_blocks("docs/reference/grpcurl.md", "sh").concat();
    for service in marshalyard::proto::services() {
        assert_contains(&commands, &format!("{}/", service.name()));
    }

    let mut shell = Command::new("bash");
    shell.args(["-euo", "pipefail", "-c", &format!("exec 2>&1\n{commands}\n{}", site.server.banner[2])]);
    let printed =
        FinishedCommand::run(shell.env("YARD_ADDRESS", &site.server.address).env("YARD_TOKEN", admin.token()))
            .await
            .expect_success();

    for documented_line in doc_code_blocks("docs/reference/grpcurl.md", "text").concat().lines() {
        assert_contains(&printed, documented_line);
    }
    assert_contains(printed, "Queues a job");
}
