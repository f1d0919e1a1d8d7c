// Starts the dashboard.

import { render } from "preact";
import { App } from "./app";
import "./styles/theme.css";
import "./styles/layout.css";
import "./styles/controls.css";
import "./styles/data.css";
import "./styles/log.css";
import { applySavedTheme } from "./ui/theme";

applySavedTheme();
render(<App />, document.body);
