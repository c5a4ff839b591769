const filter = document.getElementById("filter");
if (filter) {
  const findings = [...document.querySelectorAll(".finding")].map((element) => ({
    element,
    text: element.textContent.toLowerCase(),
  }));
  filter.hidden = false;
  filter.addEventListener("input", () => {
    const words = filter.value.toLowerCase().split(/\s+/);
    for (const { element, text } of findings) {
      element.hidden = !words.every((word) => text.includes(word));
    }
    document.getElementById("no-match").hidden = findings.some(({ element }) => !element.hidden);
  });
}
for (const button of document.querySelectorAll("[data-opens]")) {
  button.addEventListener("click", () => {
    const finding = document.getElementById(button.dataset.opens);
    finding.hidden = false;
    finding.open = true;
    finding.scrollIntoView();
  });
}
