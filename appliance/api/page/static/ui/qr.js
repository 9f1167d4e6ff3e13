// A QR code, dark on light in either theme: many phones read no other.

import { encode } from "../vendor/uqr/index.mjs";
import { svg } from "./dom.js";

export function qrCode(text, label) {
  const { data, size } = encode(text, { border: 4 });
  const squares = data.flatMap((row, y) =>
    row.map((dark, x) => (dark ? `M${x} ${y}h1v1h-1z` : "")),
  );
  return svg(
    "svg",
    { class: "qr", viewBox: `0 0 ${size} ${size}`, role: "img", "aria-label": label },
    svg("path", { d: squares.join("") }),
  );
}
