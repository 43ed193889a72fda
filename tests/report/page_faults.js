// What is wrong with the page as the browser has laid it out, as a list of sentences.
async ({ leastPixels, leastContrast }) => {
  const faults = [];
  const page = document.documentElement;
  const quoted = (node) => JSON.stringify(node.textContent.trim().slice(0, 40));

  function luminance(colour) {
    const linear = (value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
    const [red, green, blue] = colour.match(/[\d.]+/g).map((value) => linear(value / 255));
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue;
  }

  // As WCAG 2 defines it.
  function contrast(element) {
    let behind = element;
    while (getComputedStyle(behind).backgroundColor === "rgba(0, 0, 0, 0)") behind = behind.parentElement;
    const both = [getComputedStyle(element).color, getComputedStyle(behind).backgroundColor].map(luminance);
    return (Math.max(...both) + 0.05) / (Math.min(...both) + 0.05);
  }

  // An image's content is closed to scripts, so a copy of the same size is measured.
  function checkDrawing(image) {
    const bytes = Uint8Array.from(atob(image.src.split(",")[1]), (each) => each.charCodeAt(0));
    const svg = new DOMParser().parseFromString(new TextDecoder().decode(bytes), "image/svg+xml").documentElement;
    const { width, height } = image.getBoundingClientRect();
    svg.setAttribute("width", width);
    svg.setAttribute("height", height);
    const host = document.body.appendChild(document.createElement("div"));
    host.style.position = "fixed";
    host.attachShadow({ mode: "open" }).append(svg);
    const frame = svg.getBoundingClientRect();
    // matplotlib writes each line of text as a comment, and then its glyphs at a size of 100.
    const lines = [...svg.querySelectorAll("g[id^=text_] g[transform*=scale]")].map((line) => {
      const comment = (line.previousSibling?.previousSibling ?? line.parentNode.previousSibling.previousSibling);
      const { a, b } = line.getScreenCTM();
      return { name: quoted(comment), pixels: 100 * Math.hypot(a, b), box: line.getBoundingClientRect() };
    });
    host.remove();
    const where = `in ${JSON.stringify(image.alt)}`;
    if (!lines.length) faults.push(`No text was found ${where}.`);
    lines.forEach(({ name, pixels, box }, position) => {
      if (pixels < leastPixels) faults.push(`${name} ${where} is too small: ${pixels.toFixed(1)} px.`);
      const outside = [frame.left - box.left, box.right - frame.right, frame.top - box.top, box.bottom - frame.bottom];
      if (Math.max(...outside) > 0.5) faults.push(`${name} ${where} is clipped.`);
      for (const other of lines.slice(0, position)) {
        const across = Math.min(box.right, other.box.right) - Math.max(box.left, other.box.left);
        const down = Math.min(box.bottom, other.box.bottom) - Math.max(box.top, other.box.top);
        if (Math.min(across, down) > 0) faults.push(`${name} ${where} overlaps ${other.name}.`);
      }
    });
  }

  if (page.scrollWidth > page.clientWidth) faults.push(`The page scrolls sideways, to ${page.scrollWidth} px.`);

  for (const element of document.body.querySelectorAll("*")) {
    if (![...element.childNodes].some((node) => node instanceof Text && node.data.trim())) continue;
    const pixels = parseFloat(getComputedStyle(element).fontSize);
    if (pixels < leastPixels) faults.push(`${quoted(element)} is too small: ${pixels} px.`);
    if (contrast(element) < leastContrast) faults.push(`${quoted(element)} has too little contrast.`);
  }

  for (const table of document.querySelectorAll(".scrolls")) {
    const first = table.querySelector("td");
    if (first && table.scrollWidth > table.clientWidth && first.offsetWidth > table.clientWidth / 2) {
      faults.push(`The column of ${quoted(first)} hides the rest of its table.`);
    }
  }

  for (const image of [...document.images]) {
    const isDecoded = await image.decode().then(() => true, () => false);
    if (!isDecoded) faults.push(`${JSON.stringify(image.alt)} cannot be decoded.`);
    else if (image.src.startsWith("data:image/svg")) checkDrawing(image);
  }
  return faults;
}
