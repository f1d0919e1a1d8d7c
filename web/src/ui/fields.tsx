// Provides labelled form controls.

import type { JSX } from "preact";
import { useId } from "preact/hooks";

/** Describes one control of a form. Without `choices` or `type`, it is a line of text. */
export interface Field {
  name: string;
  label: string;
  hint?: string;
  placeholder?: string;
  isRequired?: boolean;
  /** A checkbox has the value "true" or "". A number is a whole number that is not negative. */
  type?: "number" | "checkbox" | "lines" | "search";
  /** The height of a field of the type `lines`. */
  rows?: number;
  choices?: Choice[];
}

export type Choice = readonly [value: string, title: string];

/** The text of a form's controls, by their names. */
export type FieldValues = Record<string, string | undefined>;

export function choicesOf(names: string[]): Choice[] {
  return names.map((name) => [name, name]);
}

/** Reads the value of a field of the type `number`. An empty field has no number. */
export function optionalNumber(text: string | undefined): number | undefined {
  return text ? Number(text) : undefined;
}

export function FieldControl({
  field,
  value,
  onChange,
}: {
  field: Field;
  value: string;
  onChange: (value: string) => void;
}): JSX.Element {
  const id = useId();
  const common = {
    id,
    value,
    required: field.isRequired,
    "aria-describedby": field.hint && `${id}-hint`,
    onInput: (event: { currentTarget: { value: string } }) => onChange(event.currentTarget.value),
  };

  let control: JSX.Element;
  if (field.choices) {
    const options = field.choices.map(([choice, title]) => (
      <option key={choice} value={choice}>
        {title}
      </option>
    ));
    control = <select {...common}>{options}</select>;
  } else if (field.type === "checkbox") {
    control = (
      <input
        {...common}
        type="checkbox"
        checked={value !== ""}
        onInput={(event) => onChange(event.currentTarget.checked ? "true" : "")}
      />
    );
  } else if (field.type === "lines") {
    control = <textarea {...common} rows={field.rows ?? 5} spellcheck={false} placeholder={field.placeholder} />;
  } else if (field.type === "number") {
    control = (
      <input
        {...common}
        inputMode="numeric"
        pattern="[0-9]{1,10}"
        title="A whole number"
        placeholder={field.placeholder}
      />
    );
  } else {
    control = <input {...common} spellcheck={false} placeholder={field.placeholder} />;
  }

  return (
    <div class={`field ${field.type ?? ""}`}>
      <label for={id}>{field.label}</label>
      {control}
      {field.hint && <small id={`${id}-hint`}>{field.hint}</small>}
    </div>
  );
}

/** Shows a control for each field. `onChange` gets the name and the new value of the field that changed. */
export function Fields({
  fields,
  values,
  onChange,
}: {
  fields: Field[];
  values: FieldValues;
  onChange: (change: Record<string, string>) => void;
}): JSX.Element {
  return (
    <>
      {fields.map((field) => (
        <FieldControl
          key={field.name}
          field={field}
          value={values[field.name] ?? ""}
          onChange={(value) => onChange({ [field.name]: value })}
        />
      ))}
    </>
  );
}
