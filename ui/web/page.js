// page.css hides the tabs until the work is restored, which would undo whatever had been chosen or typed.
const showTabs = () => document.body.classList.add("restored");
const openTab = () => document.querySelector("[role=tab][aria-selected=true]")?.innerText ?? "";
onpagehide = () => sessionStorage.tab = openTab();

// Gradio's uploads do not say which tab they are for, and one that fails concerns only that tab.
const plainFetch = fetch;
fetch = (address, options) => {
    if (options?.body instanceof FormData) {
        address = new URL(address, location);
        address.searchParams.set("tab", openTab());
    }
    return plainFetch(address, options);
};

// Takes a question and its files out of the box, and leaves whatever was added after Send.
const removeSent = ({ text, files }) => {
    const box = document.querySelector("#question textarea");
    const start = box.value.indexOf(text);
    if (start >= 0) box.setRangeText("", start, start + text.length, "preserve");
    box.dispatchEvent(new Event("input", { bubbles: true }));
    const removers = [...document.querySelectorAll("#question [aria-label='Remove file']")];
    removers.slice(0, files).reverse().forEach((button) => button.click());
};

// The other tabs of this browser must not go on showing work that was hidden or deleted.
new BroadcastChannel("vlm").onmessage = () => location.reload();
const reloadAll = () => { new BroadcastChannel("vlm").postMessage("") };
const logOut = () => fetch("logout?all_session=false", { redirect: "manual" }).then(reloadAll);

// A click that cannot be undone reaches its button only once it is confirmed.
const QUESTIONS = {
    ".clears, #log [aria-label='Clear']": "Delete the files and results of this tab, and your corrections?",
    "#keeping > button": "Delete all your files, answers, corrections and settings from the server?",
    "#masthead > button": "Logging out hides your work for good. Have you downloaded what you need?",
};
addEventListener("click", (event) => {
    const asked = Object.keys(QUESTIONS).find((selector) => event.target.closest(selector));
    if (asked && !confirm(QUESTIONS[asked])) event.stopPropagation();
}, true);

// Of plain text that is pasted with a picture, the question box would take only the picture.
addEventListener("paste", ({ target, clipboardData: data }) => {
    const hasBoth = data.types.includes("Files") && data.getData("text") && !data.types.includes("text/html");
    if (hasBoth && target.closest("#question")) document.execCommand("insertText", false, data.getData("text"));
}, true);
