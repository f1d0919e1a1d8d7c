// Shows rows in a table, whose columns can sort and whose rows can be selected.

import type { ComponentChildren, JSX } from "preact";
import { Empty } from "./layout";

export interface Column<Row> {
  title: string;
  cell: (row: Row) => ComponentChildren;
  /** `number` aligns right, `text` wraps, `detail` is left out on a phone, and `actions` has a hidden title. */
  style?: "number" | "text" | "detail" | "number detail" | "text detail" | "actions";
  sorting?: { direction?: "ascending" | "descending"; onSort: () => void };
}

export interface Selection<Row> {
  keys: string[];
  onChange: (keys: string[]) => void;
  nameOf: (row: Row) => string;
}

interface TableProps<Row> {
  /** What the table lists, for screen readers. */
  label: string;
  columns: (Column<Row> | false)[];
  rows: Row[];
  keyOf: (row: Row, index: number) => string;
  /** What to say in place of a table without rows. */
  empty: ComponentChildren;
  selection?: Selection<Row>;
}

function HeaderCell<Row>({ column: { title, style, sorting } }: { column: Column<Row> }): JSX.Element {
  return (
    <th scope="col" class={style} aria-sort={sorting?.direction}>
      {sorting ? <button onClick={sorting.onSort}>{title}</button> : <span>{title}</span>}
    </th>
  );
}

export function Table<Row>({ label, columns, rows, keyOf, empty, selection }: TableProps<Row>): JSX.Element {
  if (rows.length === 0) return <Empty>{empty}</Empty>;
  const shownColumns = columns.filter((column) => column !== false);
  const selected = new Set(selection?.keys);
  const checkbox = (name: string, keys: string[]): JSX.Element => {
    const isChecked = keys.every((key) => selected.has(key));
    const others = [...selected].filter((key) => !keys.includes(key));
    return (
      <input
        type="checkbox"
        aria-label={`Select ${name}`}
        checked={isChecked}
        onChange={() => selection?.onChange(isChecked ? others : [...others, ...keys])}
      />
    );
  };

  return (
    <div class="table" role="group" aria-label={label} tabIndex={0}>
      <table>
        <thead>
          <tr>
            {selection && <td class="select">{checkbox("all", rows.map(keyOf))}</td>}
            {shownColumns.map((column, index) => (
              <HeaderCell key={index} column={column} />
            ))}
          </tr>
        </thead>
        <tbody>
          {rows.map((row, index) => (
            <tr key={keyOf(row, index)}>
              {selection && <td class="select">{checkbox(selection.nameOf(row), [keyOf(row, index)])}</td>}
              {shownColumns.map((column, position) => (
                <td key={position} class={column.style}>
                  {column.cell(row)}
                </td>
              ))}
            </tr>
          ))}
        </tbody>
      </table>
    </div>
  );
}

/** The button under a list that has more rows than it shows. */
export function ShowMore({ onClick }: { onClick: () => void }): JSX.Element {
  return (
    <p class="show-more">
      <button onClick={onClick}>Show more</button>
    </p>
  );
}
