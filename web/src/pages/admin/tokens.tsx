// Lists, creates and revokes one user's tokens and sessions.

import type { Token } from "@proto/identity_pb";
import type { JSX } from "preact";
import { useAccount } from "../../account";
import { api } from "../../api/clients";
import { readPages } from "../../api/pages";
import { useQuery } from "../../live/use-query";
import { DialogButton, type Question, ask } from "../../ui/actions";
import { formatTime } from "../../ui/format";
import { Card, CodeBlock, Loaded } from "../../ui/layout";
import { Table } from "../../ui/table";

/** The names of users from another identity system, who can have sessions but no tokens. */
const EXTERNAL_NAME = /^(oidc|k8s|cert|mesh):/;

function createQuestion(user: string, isOwn: boolean): Question {
  return {
    title: `Create a token for ${user}`,
    text: isOwn && (
      <>
        A token for yourself expires when this session would, and keeps working if you sign out. For a longer life, use{" "}
        <code>yard token create</code>.
      </>
    ),
    fields: [
      { name: "note", label: "What it is for" },
      { name: "lifetime", label: "Lifetime", hint: "Such as 12h or 90d. Leave it empty for the longest lifetime." },
    ],
    initialValues: { lifetime: isOwn ? "" : "90d" },
    actionLabel: "Create",
    async action({ note, lifetime }) {
      const { secret } = await api.identity.createToken({ user, note, lifetime });
      ask({ title: "Copy the token now, because it cannot be shown again", text: <CodeBlock text={secret} /> });
    },
  };
}

function revokeQuestion({ id, session }: Token): Question {
  return {
    title: `Revoke the ${session ? "session" : "token"} ${id.slice(0, 12)}?`,
    text: "Whatever uses it is signed out at once, and its open streams end.",
    actionLabel: "Revoke",
    isDestructive: true,
    action: () => api.identity.revokeToken({ id }),
  };
}

export function Tokens({ user }: { user: string }): JSX.Element {
  const account = useAccount();
  const tokens = useQuery(
    user,
    (signal) =>
      readPages(
        (page) => api.identity.listTokens({ ...page, user }, { signal }),
        (reply) => reply.tokens,
      ),
    { task: false },
  );
  const createButton = !EXTERNAL_NAME.test(user) && (
    <DialogButton question={createQuestion(user, user === account.name)}>Create a token</DialogButton>
  );
  return (
    <Card title={`Sessions and tokens of ${user}`} tools={createButton}>
      <Loaded query={tokens}>
        {({ items }) => (
          <Table
            label="Sessions and tokens"
            rows={items.toSorted((left, right) => Number(right.createTime?.seconds) - Number(left.createTime?.seconds))}
            keyOf={(token) => token.id}
            empty="The user has no session and no token."
            columns={[
              { title: "Id", cell: (token) => <code>{token.id.slice(0, 12)}</code> },
              {
                title: "Note",
                style: "text",
                cell: (token) => (
                  <>
                    {token.note}{" "}
                    {token.id === account.caller.token?.id && <span class="badge running">This browser</span>}
                  </>
                ),
              },
              { title: "Created", style: "number detail", cell: (token) => formatTime(token.createTime) },
              { title: "Expires", style: "number detail", cell: (token) => formatTime(token.expireTime) || "Never" },
              {
                title: "Actions",
                style: "actions",
                cell: (token) => <DialogButton question={revokeQuestion(token)}>Revoke</DialogButton>,
              },
            ]}
          />
        )}
      </Loaded>
    </Card>
  );
}
