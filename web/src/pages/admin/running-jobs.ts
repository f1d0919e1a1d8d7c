// Tells an admin about the jobs that keep running although their owners have just lost access.

import type { RunningJob } from "@proto/acl_pb";
import { showNotice } from "../../ui/actions";
import { formatCount } from "../../ui/format";

export function warnOfRunningJobs({ runningJobs }: { runningJobs: RunningJob[] }): void {
  if (runningJobs.length === 0) return;
  const owners = [...new Set(runningJobs.map((job) => job.owner))].slice(0, 5).join(", ");
  showNotice(
    `Access was removed from ${owners}, whose jobs keep running (${formatCount(runningJobs.length, "job")}). You can kill jobs in the list of tasks.`,
    "problem",
  );
}
