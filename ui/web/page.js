// Runs once, with `element` as the page. The server holds the state: this sends it each change, again and again
// until it is acknowledged, and draws the panes that come back.
const BUSY_MS = 120, IDLE_MS = 2000, RETRY_MS = 400, PATIENCE_MS = 30000;
const find = (selector) => element.querySelector(selector);
const all = (selector) => [...element.querySelectorAll(selector)];
const controlOf = (name) => find(`[data-value="${name}"]`);
const valueOf = (control) => (control.type === 'checkbox' ? (control.checked ? 'on' : '') : control.value);

// What has not been acknowledged outlives a reload, but for files.
let {epoch = '', outbox = []} = JSON.parse(sessionStorage.vlm ?? '{}');
let drawn = {}, tab = 'chat', notice = '', wake = () => {};

function remember() {
  try {
    sessionStorage.vlm = JSON.stringify({epoch, outbox: outbox.filter((each) => !each.file)});
  } catch {} // too large to keep, but it is still sent
}

function send(action, args = [], more = {}) {
  // Of a run of keystrokes in one box, only the last matters.
  const last = outbox.at(-1);
  if (args.length === 2 && last?.action === action && last.arguments[0] === args[0]) outbox.pop();
  outbox.push({id: crypto.getRandomValues(new Uint32Array(3)).join('-'), action, arguments: args, ...more});
  remember();
  wake();
}

function setValue(name, value) {
  const control = controlOf(name);
  if (name === 'tab') showTab(value);
  else if (control?.type === 'checkbox') control.checked = Boolean(value);
  else if (control) control.value = value;
}

function change(name, value) {
  setValue(name, value);
  send('set', [name, value]);
}

function showTab(name) {
  tab = element.dataset.shown = name;
  for (const button of all('[data-tab]')) {
    const isShown = button.dataset.tab === name;
    button.setAttribute('aria-selected', isShown);
    find(`#${button.dataset.tab}`).hidden = !isShown;
  }
}

function say(text, link) {
  const banner = find('#banner');
  banner.hidden = !text;
  if (!banner.textContent.startsWith(text) || !text) {
    banner.replaceChildren(text, ...(link ? [' ', Object.assign(document.createElement('a'), link)] : []));
  }
}

// Changes only what differs, so that focus, selection, scrolling and a half-typed edit stay.
function patch(old, fresh) {
  const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? ''}`;
  const wanted = [...fresh.childNodes].filter((node) => node.nodeValue?.trim() !== '' || fresh.childNodes.length === 1);
  const spare = Map.groupBy([...old.childNodes], identity);
  const nodes = wanted.map((node) => {
    const kept = spare.get(identity(node))?.shift();
    if (!kept) return node;
    if (kept.nodeType === Node.TEXT_NODE) {
      if (kept.nodeValue !== node.nodeValue) kept.nodeValue = node.nodeValue;
    } else if (kept.nodeName === 'TEXTAREA') {
      const isEdited = kept === document.activeElement || outbox.some((each) => each.arguments[0] === kept.dataset.key);
      if (!isEdited) kept.value = node.value;
    } else {
      for (const {name} of [...kept.attributes]) if (name !== 'open' && !node.hasAttribute(name)) kept.removeAttribute(name);
      for (const {name, value} of node.attributes) if (kept.getAttribute(name) !== value) kept.setAttribute(name, value);
      patch(kept, node);
    }
    return kept;
  });
  for (const node of [...spare.values()].flat()) node.remove();
  nodes.forEach((node, at) => old.childNodes[at] === node || old.insertBefore(node, old.childNodes[at] ?? null));
}

async function call(path, body, patience) {
  const options = body === undefined ? {} : {method: 'POST', headers: {'X-Vlm-Page': '1'}, body};
  const response = await fetch(`vlm/${path}`, {...options, signal: patience && AbortSignal.timeout(patience)});
  if (response.ok) return response;
  const {detail} = await response.json().catch(() => ({}));
  throw Object.assign(new Error(detail), {status: response.status});
}

async function sync(operations) {
  const body = JSON.stringify({epoch, drawn, operations}, (_, each) => each?.toWellFormed?.() ?? each);
  const reply = await (await call('sync', body, PATIENCE_MS)).json();
  outbox = outbox.filter((each) => !operations.includes(each));
  if (epoch && epoch !== reply.epoch) {
    notice = 'The server was restarted, or this page was away too long. Its earlier files and answers are gone.';
    if (!reply.values) for (const control of all('[data-value]')) send('set', [control.dataset.value, valueOf(control)]);
    const questions = operations.filter((each) => each.action === 'chat.ask');
    if (questions.length) change('draft', [...questions.map((each) => each.arguments[0]), controlOf('draft').value].join('\n').trim());
  }
  epoch = reply.epoch;
  if (reply.values) {
    for (const [name, value] of Object.entries(reply.values)) setValue(name, value);
    for (const each of outbox) if (each.action === 'set') setValue(...each.arguments);
    find('.layout').inert = false;
  }
  for (const [id, [digest, html]] of Object.entries(reply.panes)) {
    patch(find(`#${id}`), Object.assign(document.createElement('template'), {innerHTML: html}).content);
    drawn[id] = digest;
  }
  return reply.busy;
}

async function transfer({id, action, arguments: [target], file, more}) {
  if (action === 'upload') {
    say(`Uploading ${file.name}…`);
    return call(`upload/${target}?${new URLSearchParams({id, name: file.name, more})}`, file);
  }
  const response = await call(`download/${target}`);
  const download = response.headers.get('Content-Disposition').split('"')[1];
  const link = Object.assign(document.createElement('a'), {href: URL.createObjectURL(await response.blob()), download});
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), PATIENCE_MS);
}

// One request at a time and in order, so that a question follows its files and a download follows the edits.
async function pump() {
  for (;;) {
    let pause = 0, sent = [];
    try {
      const next = outbox.findIndex((each) => ['upload', 'download'].includes(each.action));
      if (next === 0 && epoch) {
        await transfer((sent = [outbox[0]])[0]);
        outbox.shift();
      }
      const end = outbox.findIndex((each) => ['upload', 'download'].includes(each.action));
      const isBusy = await sync((sent = outbox.slice(0, end < 0 ? undefined : end)));
      pause = outbox.length ? 0 : isBusy ? BUSY_MS : IDLE_MS;
      say(notice);
    } catch (error) {
      pause = RETRY_MS;
      if (error.status === 401) say('Please log in again. What you typed is kept.', {href: '.', textContent: 'Log in'});
      else if (error.status === 409) await sync([]).catch(() => {});
      else if (error.status === 503) say(error.message);
      else if (error.status < 500 || (sent[0]?.file && !(await sent[0].file.slice(0, 1).text().then(() => true, () => false)))) {
        // Sending it again would fail again.
        outbox = outbox.filter((each) => !sent.includes(each));
        say((notice = error.status ? error.message : `${sent[0].file.name} cannot be read. Is it a folder?`));
        const question = sent.find((each) => each.action === 'chat.ask');
        if (question) setValue('draft', question.arguments[0] + controlOf('draft').value);
      } else say('No connection to the server. Nothing is lost, and the page keeps trying.');
      if (error.status === 401) for (const control of all('[data-value]')) keepForLogin(control);
    }
    remember();
    await new Promise((resolve) => { wake = resolve; setTimeout(resolve, pause); });
  }
}

// A restarted server has forgotten the controls, and logging in reloads the page.
function keepForLogin(control) {
  const name = control.dataset.value;
  if (Object.keys(drawn).length && !outbox.some((each) => each.action === 'set' && each.arguments[0] === name)) {
    outbox.push({id: name, action: 'set', arguments: [name, valueOf(control)]});
  }
}

function upload(files) {
  [...files].forEach((file, at) => send('upload', [tab], {file, more: at > 0}));
}

function submit(box) {
  notice = '';
  send(box.dataset.send, [box.value]);
  if (box.nodeName !== 'TEXTAREA') return;
  change(box.dataset.value, '');
  find('#chat-transcript').scrollTop = 0; // the column is reversed
}

async function photograph() {
  const dialog = find('#camera'), video = dialog.querySelector('video');
  try {
    video.srcObject = await navigator.mediaDevices.getUserMedia({video: {facingMode: 'environment', width: 1920}});
  } catch {
    return say((notice = 'The camera cannot be opened. Browsers offer it only on localhost or over HTTPS, if you allow it.'));
  }
  dialog.returnValue = '';
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener('close', resolve, {once: true}));
  if (dialog.returnValue === 'take' && video.videoWidth) {
    const canvas = Object.assign(document.createElement('canvas'), {width: video.videoWidth, height: video.videoHeight});
    canvas.getContext('2d').drawImage(video, 0, 0);
    canvas.toBlob((blob) => upload([new File([blob], 'webcam.jpg')]), 'image/jpeg', 0.95);
  }
  for (const track of video.srcObject.getTracks()) track.stop();
}

element.addEventListener('click', (event) => {
  const button = event.target.closest('button');
  // The second click of a double one would land on whatever the first has put there.
  if (!button || button.getAttribute('aria-disabled') === 'true' || event.detail > 1) return;
  const {action, argument, choose, confirm: question, submit: box, return: text} = button.dataset;
  if (button.dataset.tab) change('tab', button.dataset.tab);
  else if (choose) find(`[data-upload="${choose}"]`).click();
  else if (box) submit(controlOf(box));
  else if ('camera' in button.dataset) photograph();
  else if (action?.startsWith('download.')) send('download', [action.slice('download.'.length)]);
  else if (action && (!question || confirm(question))) {
    send(action, argument ? [argument] : []);
    if (text) change('draft', [text, controlOf('draft').value].join('\n').trim());
  }
});
element.addEventListener('input', ({target}) => {
  if (target.dataset.value) send('set', [target.dataset.value, valueOf(target)]);
  else if (target.dataset.edit) send(target.dataset.edit, [target.dataset.key, target.value]);
});
element.addEventListener('change', ({target}) => {
  if (!target.dataset.upload) return;
  upload(target.files);
  target.value = '';
});
element.addEventListener('keydown', (event) => {
  if (event.key !== 'Enter' || !event.target.dataset.send || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  submit(event.target);
});
element.addEventListener('error', ({target}) => {
  if (target.nodeName !== 'IMG' || (target.tries = (target.tries ?? 0) + 1) > 5) return;
  setTimeout(() => target.setAttribute('src', target.getAttribute('src')), target.tries * IDLE_MS);
}, true);
document.addEventListener('dragover', (event) => event.dataTransfer.types.includes('Files') && event.preventDefault());
for (const [kind, data] of [['drop', 'dataTransfer'], ['paste', 'clipboardData']]) {
  document.addEventListener(kind, (event) => {
    if (!event[data].files.length) return;
    event.preventDefault();
    upload(event[data].files);
  });
}
addEventListener('beforeunload', (event) => outbox.some((each) => each.file) && event.preventDefault());

find('#settings').open = matchMedia('(min-width: 860px)').matches;
showTab(tab);
pump();
