//! Tells waiting jobs what has become of those in their `after`.

use tokio::time::sleep;

use super::{Control, Retry};

pub async fn run(control: &Control) {
    let (mut fates, mut retry) = (control.store.listen_for_fates(), Retry::default());
    loop {
        let told = match control.store.untold().await {
            Ok(untold) if untold.is_empty() => {
                fates.rung().await;
                continue;
            }
            Ok(untold) => control.store.tell(&untold).await,
            Err(error) => Err(error),
        };
        match told {
            Ok(()) => retry = Retry::default(),
            Err(error) => sleep(retry.after("release waiting jobs", &error)).await,
        }
    }
}
