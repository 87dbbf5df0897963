// On a touch screen a swipe has to scroll the page, so nothing is dragged there.
function draw(plot, {data, layout, config}) {
  const touch = matchMedia("(pointer: coarse), (max-width: 700px)").matches;
  const drag = touch ? {dragmode: false} : {};
  const bar = touch ? {displayModeBar: false} : {};
  return Plotly.react(plot, data, {...layout, ...drag}, {...config, ...bar});
}

function drawPlots() {
  for (const plot of document.querySelectorAll(".plot:not(.js-plotly-plot)")) {
    // With a view box, a plot shrinks to the paper without being drawn again.
    const scalable = () => plot.querySelectorAll(".main-svg").forEach(svg =>
      svg.setAttribute("viewBox", `0 0 ${svg.getAttribute("width")} ${svg.getAttribute("height")}`));
    draw(plot, JSON.parse(plot.nextElementSibling.textContent)).then(() => {
      scalable();
      plot.on("plotly_afterplot", scalable);
    });
  }
}
