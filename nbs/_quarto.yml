project:
  type: website

tbl-colwidths: false

format:
  html:
    theme: cosmo
    css: styles.css
    toc: true
    code-overflow: wrap
    grid:
      sidebar-width: 230px
      body-width: 960px
      margin-width: 170px

website:
  navbar:
    background: primary
    search: true
  sidebar:
    style: floating
    collapse-level: 1

# nbdev writes nbdev.yml from pyproject.toml.
metadata-files: [nbdev.yml, sidebar.yml]
