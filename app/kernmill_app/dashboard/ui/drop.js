// A file input that also accepts drag and drop.

import { h, setChildren } from "../lib/dom.js";
import { buildIcon } from "./blocks.js";
import { showToast } from "./controls.js";

/** Calls `sendFile(file, onProgress)` for one file at a time, as does `handleFile(file)`. */
export function buildDropZone(title, hint, sendFile) {
  const [note, progress] = [
    h("span.muted", { role: "status" }, hint),
    h("progress", { hidden: true, ariaLabel: "Upload" }),
  ];
  const handleFile = async (file) => {
    if (!file || !progress.hidden) return;
    const reportProgress = (fraction) => {
      progress.value = fraction;
      const text = `${fraction < 1 ? "Sending" : "Reading"} ${file.name}…`;
      if (note.textContent !== text) setChildren(note, text);
    };
    reportProgress(0);
    progress.hidden = false;
    await sendFile(file, reportProgress).catch((error) => showToast("bad", error.message));
    progress.hidden = true;
    setChildren(note, hint);
  };
  const onchange = () => {
    handleFile(input.files[0]);
    input.value = ""; // So that the same file can be chosen again.
  };
  const input = h("input.unseen", { type: "file", onchange });
  const createHoverHandler = (isOver) => () => void zone.classList.toggle("over", isOver);
  const ondrop = ({ dataTransfer: { files } }) => {
    createHoverHandler(false)();
    if (files.length > 1) showToast("bad", "Drop one file at a time.");
    else handleFile(files[0]);
  };
  const properties = {
    handleFile,
    ondragover: createHoverHandler(true),
    ondragleave: createHoverHandler(false),
    ondrop,
  };
  const zone = h(
    "label.drop",
    properties,
    h("span.emblem", buildIcon("upload")),
    h("strong", title),
    note,
    progress,
    input,
  );
  return zone;
}
