// The other tabs of this browser must not go on showing work that was hidden or deleted.
new BroadcastChannel("vlm").onmessage = () => location.reload();

// Of plain text that is pasted with a picture, the question box would take only the picture.
addEventListener("paste", ({ target, clipboardData: data }) => {
    const hasBoth = data.types.includes("Files") && data.getData("text") && !data.types.includes("text/html");
    if (hasBoth && target.closest("#question")) document.execCommand("insertText", false, data.getData("text"));
}, true);

// A question that is sent during an upload would wait for it, and then go even if the upload failed.
for (const kind of ["keydown", "click"]) {
    addEventListener(kind, (event) => {
        const sends = event.target.closest(kind === "click" ? ".submit-button" : "textarea") && (event.key ?? "Enter") === "Enter";
        if (sends && !event.shiftKey && event.target.closest("#question:has(.loader)")) {
            event.preventDefault();
            event.stopPropagation();
        }
    }, true);
}
