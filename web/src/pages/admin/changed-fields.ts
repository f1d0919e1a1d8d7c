// Builds the mask of an update from what the user changed in a form, so that another admin's change to another field
// is not undone.

import type { Field, FieldValues } from "../../ui/fields";

/** Runs `update` with the names of the changed fields as its mask, unless nothing has changed. */
export async function updateChangedFields(
  fields: Field[],
  before: FieldValues,
  after: FieldValues,
  update: (updateMask: { paths: string[] }) => Promise<unknown>,
): Promise<void> {
  const paths = fields.map(({ name }) => name).filter((name) => (before[name] ?? "") !== (after[name] ?? ""));
  if (paths.length > 0) await update({ paths });
}
