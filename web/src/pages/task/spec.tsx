// Shows a task's spec as YAML.

import { toJson } from "@bufbuild/protobuf";
import { TaskSpecSchema } from "@proto/spec_pb";
import type { Task } from "@proto/task_pb";
import type { JSX } from "preact";
import { Card, CodeBlock, Loaded } from "../../ui/layout";
import { useModule } from "../../ui/on-demand";

export function SpecTab({ task }: { task: Task }): JSX.Element {
  const yaml = useModule(() => import("yaml"));
  const specs = { "As it was submitted": task.submittedSpec, "With what the server filled in": task.spec };
  return (
    <Loaded query={yaml}>
      {({ stringify }) => (
        <div class="grid">
          {Object.entries(specs).map(
            ([title, spec]) =>
              spec && (
                <Card key={title} title={title}>
                  <CodeBlock
                    text={stringify(toJson(TaskSpecSchema, spec, { useProtoFieldName: true }), {
                      lineWidth: 0,
                      version: "1.1",
                    })}
                  />
                </Card>
              ),
          )}
        </div>
      )}
    </Loaded>
  );
}
